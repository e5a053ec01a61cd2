"""The fewest threads that meet a target. A thread more never does harm, so it bisects."""

import math
from bisect import bisect_left
from dataclasses import replace

from bucketwheel.loadtest.plan.model import (
    LARGEST,
    MOST_THREADS,
    NoAnswer,
    Queue,
    SteadyState,
    predict,
)


def fewest_threads(
    queue: Queue, *, p99_wait: float | None = None, drop: float | None = None
) -> Queue:
    """Return the queue with its threads replaced, or raise NoAnswer if no number will do."""
    if p99_wait is not None and not 0 <= p99_wait <= LARGEST:
        raise ValueError(f"the p99 target must be from 0 to 1e9 seconds, not {p99_wait:g}")
    if drop is not None and not 0 < drop < 1:
        raise ValueError(f"the drop target must be above 0 and below 1 (100%), not {drop:g}")

    def is_enough(threads: int) -> bool:
        candidate = replace(queue, threads=threads)
        if not candidate.is_stable:
            return False
        state = SteadyState(candidate)
        return (drop is None or state.drop_probability <= drop * (1 + 1e-12)) and (
            p99_wait is None or state.waiting.share_longer_than(p99_wait) <= 0.01
        )

    most = min(MOST_THREADS, queue.capacity or MOST_THREADS)
    most = min(most, math.ceil(queue.gil_limit or most))
    high = 1  # Doubling first, since a try costs as much as it has threads.
    while not is_enough(high):
        if high == most:
            raise NoAnswer(_explain_miss(replace(queue, threads=most)))
        high = min(2 * high, most)
    return replace(queue, threads=bisect_left(range(high), True, high // 2 + 1, key=is_enough))


def _explain_miss(best: Queue) -> str:
    if best.threads == best.capacity:
        cause = f"A capacity of {best.capacity:,} has no work for more threads: raise it."
    elif best.gil_limit and best.threads >= best.gil_limit:
        cause = best.gil_advice()
    else:
        cause = f"The search ends at {MOST_THREADS:,} threads."
    if not best.is_stable:
        return f"No number of threads keeps up with {best.arrival_rate:,.6g} a second. {cause}"
    at_best = predict(best)
    return (
        f"No number of threads meets the target: at best {at_best.drop_probability * 100:.3g}% are "
        f"dropped, and the p99 wait is {at_best.p99_wait:.3g} s. {cause}"
    )
