"""Find where a peer beats thread-pool, or another queue beats the bucket table."""

from collections.abc import Iterator, Mapping
from itertools import product

from bucketwheel.loadtest.benchmarks import ingest, queues
from bucketwheel.loadtest.benchmarks.contenders import (
    COROUTINES,
    NO_GIL,
    PEERS,
    POOL,
    SHARED_COMMIT,
)
from bucketwheel.loadtest.benchmarks.results import Column, Footprint, Results
from bucketwheel.loadtest.benchmarks.tables import figure

TAIL_FACTOR = 2  # Tails are noisy, so a smaller difference is not listed.
FOOTPRINT_FIGURES = {
    "empty_bytes": "Memory at the start",
    "bytes_per_connection": "Memory for each connection",
    "idle_cpu_share": "Idle CPU",
}


def losses(results: Results) -> Iterator[str]:
    for name, section in results.items():
        if name == "table":
            yield from _of_the_table(section.columns)
        elif name == "memory":
            yield from _in_footprint(section.footprints)
        elif name == "ingest":
            yield from _in_ingest(section.columns)
        else:
            for title, column in section.columns.items():
                for suffix in "", NO_GIL:
                    if POOL.name + suffix in column:
                        yield from _under_load(title, column, suffix)


def _under_load(title: str, column: Column, suffix: str) -> Iterator[str]:
    ours = column[POOL.name + suffix]
    peers = {
        peer.name: cell
        for peer in (*PEERS, COROUTINES, SHARED_COMMIT)
        if (cell := column.get(peer.name + suffix)) and cell.rounds
    }
    if not (ours.rounds and ours.median()):
        yield f"**{title}{suffix}**: `{POOL.name}` has no result."
        return
    found = [
        f"{name} is {cell.median() / ours.median():.2f} times as fast"
        + (" (the rounds overlap)" if cell.slowest <= ours.fastest else "")
        for name, cell in sorted(peers.items(), key=lambda item: -item[1].median())
        if cell.median() > ours.median()
    ]
    # A server that starves some connections shows the others a short tail.
    tails = {name: cell.median("p99") for name, cell in peers.items() if not cell.faults}
    if tails and min(tails.values()) * TAIL_FACTOR < ours.median("p99"):
        best = min(tails, key=tails.__getitem__)
        found.append(f"{best} has {tails[best] / ours.median('p99'):.0%} of the p99")
    if found:
        yield f"**{title}{suffix}**: {'; '.join(found)}."


def _in_ingest(columns: Mapping[str, Column]) -> Iterator[str]:
    for title, column in columns.items():
        ours, theirs = column[ingest.OURS].median(), column[ingest.PEER].median()
        if theirs > ours > 0:
            yield f"**{title}**: the asyncio gateway is {theirs / ours:.2f} times as fast."


def _in_footprint(footprints: Mapping[str, Footprint]) -> Iterator[str]:
    for key, title in FOOTPRINT_FIGURES.items():
        ours = getattr(footprints[POOL.name], key)
        if less := [peer.name for peer in PEERS if getattr(footprints[peer.name], key) < ours]:
            yield f"**{title}**: lower with {', '.join(less)}."


def _of_the_table(columns: Mapping[str, Column]) -> Iterator[str]:
    for name, suffix in product(queues.QUEUES, ("", NO_GIL)):
        rival, ours = name + suffix, queues.TABLE + suffix
        measured = [each for each in columns.values() if ours in each and each[ours].median()]
        ratios = [each[rival].median() / each[ours].median() for each in measured]
        if wins := sum(ratio > 1 for ratio in ratios):
            yield (
                f"**The table alone**: {rival} is faster in {wins} of {len(ratios)} cases, "
                f"and at most {figure(max(ratios))} times as fast."
            )
