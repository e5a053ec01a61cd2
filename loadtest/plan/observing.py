"""A running server's rates, from two readings of its status. Blocks between them."""

import time
from dataclasses import dataclass, replace

from bucketwheel.clients.admin import AdminClient, Json, comparable
from bucketwheel.loadtest.plan.model import NoAnswer

COUNTERS = ("uptime_seconds", "frames", "handler_seconds", "cpu_seconds")
BACKLOGS = ("table_depth", "paused_connections")
FEW_FRAMES = 100  # Rates from fewer are uncertain by more than a tenth.


@dataclass(frozen=True, kw_only=True)
class Observation:
    arrival_rate: float
    service_time: float
    cpu_share: float
    threads: int
    notes: list[str]


def observe(server: AdminClient, seconds: float) -> Observation:
    before = server.status()
    time.sleep(seconds)
    return between(before, server.status())


def between(before: Json, after: Json) -> Observation:
    """The rates between two statuses or, if nothing was handled then, since the server's start."""
    if "workers" in after:
        return _of_one_worker(before, after)
    seconds, frames, handling, cpu = (after[name] - before[name] for name in COUNTERS)
    if after["pid"] != before["pid"] or seconds < 0:
        raise NoAnswer("The server restarted while it was watched. Try again.")
    if frames and handling:
        notes = [f"The server handled {frames:,} frames in the {seconds:.1f} s it was watched."]
    elif after["frames"] and after["handler_seconds"]:
        seconds, frames, handling, _ = (after[name] for name in COUNTERS)
        cpu = 0.0  # The total includes starting up, which would pass for the handlers' work.
        notes = [
            f"The server finished no frame while it was watched, so these are the averages of its "
            f"{frames:,} frames in {seconds:,.1f} s since it started, idle time included, and its "
            "CPU share is unknown. Ask again under load."
        ]
    else:
        raise NoAnswer(
            "The server has finished no frame yet, so it has no rates. Ask again under load."
        )
    if frames < FEW_FRAMES:
        notes.append("So few frames give only rough rates: a longer --watch sees more.")
    if all(any(status[name] for name in BACKLOGS) for status in (before, after)):
        notes.append(
            "Frames were waiting at both ends of the watch. If the server is falling behind, more "
            "arrive than it handles: give the true --arrival-rate."
        )
    return Observation(
        arrival_rate=frames / seconds,
        service_time=handling / frames,
        cpu_share=min(cpu / handling, 1.0),
        threads=after["threads"],
        notes=notes,
    )


def _of_one_worker(before: Json, after: Json) -> Observation:
    """The model is of one process, with its one GIL. So it is given the average worker."""
    if not (pairs := comparable(before, after)):
        raise NoAnswer("Every worker was replaced while the server was watched. Try again.")
    sums = [
        {name: sum(each[name] for each in side) for name in (*COUNTERS, *BACKLOGS)}
        for side in zip(*pairs, strict=True)
    ]
    same = {"pid": 0, "threads": after["threads"]}
    seen = between(sums[0] | same, sums[1] | same)
    note = (
        f"These rates are those of one average worker, of the {len(pairs)} that were watched, and "
        "the seconds above are summed over them. The threads that follow are for each worker."
    )
    return replace(seen, notes=[*seen.notes, note])
