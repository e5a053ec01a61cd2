"""Rewrite the page's blocks, each between `<!-- NAME -->` and `<!-- /NAME -->`, and its charts."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from bucketwheel.loadtest.benchmarks import charts, ingest, picks, polls, protocols, queues, tables
from bucketwheel.loadtest.benchmarks.losses import losses
from bucketwheel.loadtest.benchmarks.results import Column, Results, Section

UNITS = {
    "tls": "Replies or connections a second",
    "reconnects": "Connections a second",
}


def rewrite(page: Path, results: Results) -> None:
    blocks = {
        "hardware": _hardware(results),
        "losses": "\n".join(f"- {loss}" for loss in losses(results)) or "None was measured.",
    }
    for name, section in results.items():
        parts = [*_parts(name, section, page.parent), tables.faults(section.columns)]
        blocks[name] = "\n\n".join(filter(None, parts))
    text = page.read_text(encoding="utf-8")
    for name, block in blocks.items():
        found = re.search(rf"<!-- {name} -->(.*?)<!-- /{name} -->", text, re.DOTALL)
        if not found:
            raise ValueError(f"{page} lacks the lines <!-- {name} --> and <!-- /{name} -->")
        text = f"{text[: found.start(1)]}\n\n{block}\n\n{text[found.end(1) :]}"
    page.write_text(text, encoding="utf-8")


def _hardware(results: Results) -> str:
    sections: dict[str, list[str]] = {}
    for name, section in results.items():
        sections.setdefault(section.machine, []).append(name)
    if len(sections) == 1:
        return next(iter(sections))
    return "\n".join(f"- {', '.join(names)}: {machine}" for machine, names in sections.items())


def _parts(name: str, section: Section, folder: Path) -> Iterator[str]:
    def chart(unit: str, panels: Mapping[str, Mapping[str, float]]) -> str:
        image = f"images/performance-{name}.svg"
        charts.draw(folder / image, unit, panels)
        return f"![{unit}, as bars]({image})"

    if name == "memory":
        found = section.footprints.items()
        panels = {
            "At the start, MiB": {label: each.empty_bytes / 2**20 for label, each in found},
            "KiB a connection": {label: each.bytes_per_connection / 2**10 for label, each in found},
        }
        yield chart("Resident memory", panels)
        yield tables.footprints(section.footprints)
    elif name == "syslog":
        yield chart("Messages a second", _rates(section.columns))
        yield tables.grid("Messages a second", section.columns, tables.rate)
        yield tables.grid("Server's CPU for each, µs", section.columns, tables.cpu)
    elif name == "table":
        most = [queues.title(each, queues.THREAD_COUNTS[-1]) for each in queues.PATTERNS]
        yield chart("Ids a second", _rates({title: section.columns[title] for title in most}))
        for pattern in queues.PATTERNS:
            columns = {
                title.removeprefix(f"{pattern}, "): column
                for title, column in section.columns.items()
                if title.startswith(pattern)
            }
            yield tables.grid(f"{pattern}, ids a second", columns, tables.rate)
    elif name == "strategies":
        for title, column in section.columns.items():
            yield tables.picks(title, column, picks.BASELINE)
    elif name == "polls":
        yield tables.polls(section.columns[polls.TITLE])
    elif name == "locks":
        yield tables.grid("CPU for each use, µs", section.columns, tables.cpu)
    elif name == "dumps":
        yield tables.grid("Readings a second", section.columns, tables.rate)
    elif name == "ingest":
        unit, columns = "Records a second", section.columns
        yield chart(unit, _rates(columns))
        yield tables.with_ratio(unit, columns, "rate", ingest.OURS, ingest.PEER)
        unit = "Server's CPU for each record, µs"
        yield tables.with_ratio(unit, columns, "cpu_per_reply", ingest.OURS, ingest.PEER)
    elif name == "handshakes":
        yield tables.grid("The established device's worst reply, ms", section.columns, tables.p99)
        yield tables.grid("Handshakes a second", section.columns, tables.rate)
    elif name == "protocols":
        yield tables.costs(section.columns[protocols.TITLE], protocols.BASELINE)
    else:
        unit = UNITS.get(name, "Replies a second")
        yield chart(unit, _rates(section.columns))
        yield tables.grid(unit, section.columns, tables.rate)
        yield "<details><summary>Latency and processor time</summary>"
        yield tables.grid("p99, ms", section.columns, tables.p99)
        yield tables.grid("Server's CPU for each, µs", section.columns, tables.cpu)
        yield "</details>"


def _rates(columns: Mapping[str, Column]) -> dict[str, dict[str, float]]:
    return {
        title: {label: cell.median() for label, cell in column.items() if cell.rounds}
        for title, column in columns.items()
    }
