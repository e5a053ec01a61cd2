"""Reading a trace, as `AdminClient.trace()` returns it: its figures, and what it leaves out."""

import heapq
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bucketwheel.clients.text import counted, duration

ASYNC_HOOKS = "async-hooks"  # In place of a thread, for calls that run on the app's loop.
NO_DEVICE = "(before login)"

Trace = Mapping[str, Any]
Turn = Mapping[str, Any]


def is_async(turn: Turn) -> bool:
    return str(turn["thread"]).endswith(ASYNC_HOOKS)


def is_unfinished(turn: Turn, trace: Trace) -> bool:
    return bool(turn["ended_at"] == trace["ended_at"])


def waited(turn: Turn) -> float:
    return float(turn["started_at"] - turn["inserted_at"])


def ran(turn: Turn) -> float:
    return float(turn["ended_at"] - turn["started_at"])


def device_of(turn: Turn) -> str:
    return NO_DEVICE if turn["device"] is None else str(turn["device"])


def by_thread(trace: Trace) -> dict[str, list[Turn]]:
    """Each thread's turns. A process's threads come in the order in which they were started."""
    threads: dict[str, list[Turn]] = {}
    for turn in trace["turns"]:
        threads.setdefault(turn["thread"], []).append(turn)
    return {name: threads[name] for name in sorted(threads, key=_with_numbers_padded)}


def summary(trace: Trace) -> Iterator[tuple[str, str]]:
    """Labels and lines. They hold devices' ids as they are, for the caller to escape."""
    turns = trace["turns"]
    window = duration(trace["ended_at"] - trace["started_at"])
    change = f", changed from {trace['paradigm_before']}" if "paradigm_before" in trace else ""
    yield "Trace", f"{window} under {trace['paradigm']}{change}"
    if not turns:
        yield "Turns", "none: no thread ran a frame in that time"
        return
    devices = {turn["device"] for turn in turns} - {None}
    frames = counted(sum(turn["frames"] for turn in turns), "frame")
    on_workers = [turn for turn in turns if not is_async(turn)]
    yield "Turns", f"{len(on_workers):,}, with {frames} of {counted(len(devices), 'device')}"
    if on_workers:
        threads = len({turn["thread"] for turn in on_workers})
        yield "Threads", f"{threads:,}, and at most {_most_at_once(on_workers):,} in a turn at once"
        yield "Wait in table", _spread([waited(turn) for turn in on_workers])
        yield "Turn time", _spread([ran(turn) for turn in on_workers])
    if calls := [ran(turn) for turn in turns if is_async(turn)]:
        yield "Async calls", f"{len(calls):,}: {_spread(calls)}"
    for label, turn in zip(("Longest", "", ""), heapq.nlargest(3, turns, key=ran), strict=False):
        still = ", and still running" if is_unfinished(turn, trace) else ""
        yield label, f"{device_of(turn)} on {turn['thread']}: {duration(ran(turn))}{still}"


def omissions(trace: Trace) -> Iterator[str]:
    """A sentence for each thing that the server left out."""
    if trace["dropped"]:
        text = f"{counted(trace['dropped'], 'turn')} did not fit in the recording"
        if "complete_until" in trace:
            whole = duration(max(trace["complete_until"] - trace["started_at"], 0))
            text += f", so only the first {whole} is complete"
        yield f"{text}."
    for each in trace.get("missing", ()):
        yield f"The turns of {each['node']} are missing: {each['error'].rstrip('.')}."


def _with_numbers_padded(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _most_at_once(turns: Sequence[Turn]) -> int:
    starts = [(turn["started_at"], 1) for turn in turns]
    running = most = 0
    for _, change in sorted(starts + [(turn["ended_at"], -1) for turn in turns]):
        running += change
        most = max(most, running)
    return max(most, 1)  # A turn can be too short for its two times to differ.


def _spread(seconds: list[float]) -> str:
    seconds.sort()
    median, p99 = (seconds[int(len(seconds) * share)] for share in (0.5, 0.99))
    return f"p50 {duration(median)}, p99 {duration(p99)}, longest {duration(seconds[-1])}"
