"""What must hold of a recorded run. Each check returns its violations. There is no I/O here."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import combinations, pairwise

THAW_SECONDS = 0.5  # A call that was frozen on its way in writes its first line only afterwards.


@dataclass(frozen=True)
class Fault:
    kind: str  # kill, freeze, cut or etcd
    pid: int
    start: float
    end: float


@dataclass(frozen=True)
class Span:
    pid: int
    device: str
    number: int
    epoch: int
    start: float
    end: float
    finished: bool


def spans(events, kind, faults):
    """One that never ended lasts until its process was killed."""
    killed = {fault.pid: fault.start for fault in faults if fault.kind == "kill"}
    starts, ends = {}, {}
    for event in events:
        if event["kind"] in (kind, f"{kind}-end"):
            which = event["pid"], event["device"], event["number"], event["epoch"]
            (starts if event["kind"] == kind else ends)[which] = event["at"]
    return [
        Span(*which, at, ends.get(which, killed.get(which[0], math.inf)), which in ends)
        for which, at in starts.items()
    ]


def by_device(handlers):
    devices = defaultdict(list)
    for span in sorted(handlers, key=lambda span: span.start):
        devices[span.device].append(span)
    return devices.values()


def was_stranded(span, faults, lease):
    """Whether it was already running when its node froze, or lost its lease for being cut off."""
    for fault in faults:
        if fault.pid == span.pid and span.end >= fault.start:
            if fault.kind == "freeze" and span.start <= fault.end + THAW_SECONDS:
                return True
            if fault.kind == "cut" and span.start <= fault.start + lease:
                return True
    return False


def missing_frames(acknowledged, handlers):
    done = {(span.device, span.number) for span in handlers if span.finished}
    return sorted(set(acknowledged) - done)


def overlaps(handlers):
    """Each pair, the lower epoch first."""
    return [
        tuple(sorted((one, other), key=lambda span: span.epoch))
        for device in by_device(handlers)
        for one, other in combinations(device, 2)
        if other.start < one.end
    ]


def forbidden_overlaps(handlers, faults, lease):
    return [
        (lower, higher)
        for lower, higher in overlaps(handlers)
        if not (lower.epoch < higher.epoch and was_stranded(lower, faults, lease))
    ]


def out_of_order(handlers, faults, lease):
    sound = [span for span in handlers if not was_stranded(span, faults, lease)]
    return [
        (one, other)
        for device in by_device(sound)
        for one, other in pairwise(device)
        if other.number < one.number or other.epoch < one.epoch
    ]


def started_in_doubt(handlers, faults, lease):
    return [
        span
        for fault in faults
        for span in handlers
        if fault.kind == "cut" and span.pid == fault.pid
        if fault.start + lease < span.start < fault.end
    ]


def most_holders(events, faults):
    """One that was told LockLost counts until the fault that cost it its lease."""
    lost = {
        (event["pid"], event["device"], event["number"], event["epoch"])
        for event in events
        if event["kind"] == "permit-lost"
    }
    steps = []
    for span in spans(events, "permit", faults):
        end = span.end
        if (span.pid, span.device, span.number, span.epoch) in lost:
            end = max(f.start for f in faults if f.pid == span.pid and f.start <= span.end)
        if span.start < end:
            steps += [(span.start, 1), (end, -1)]
    holders = most = 0
    for _, step in sorted(steps):
        holders += step
        most = max(most, holders)
    return most


def repeated_partitions(events):
    runs = Counter(event["key"] for event in events if event["kind"] == "partition")
    return sorted(key for key, count in runs.items() if count > 1)


def longest_wait(times, start, end):
    return max(later - earlier for earlier, later in pairwise([start, *times, end]))
