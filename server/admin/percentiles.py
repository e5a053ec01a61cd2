"""Percentiles from a histogram."""

from collections.abc import Sequence

SHARES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p999": 0.999}


def percentiles(counts: Sequence[int], bounds: Sequence[float]) -> dict[str, float | None]:
    """Each is None if nothing was counted. `bounds` are the buckets' upper ends."""
    return {name: _percentile(counts, bounds, share) for name, share in SHARES.items()}


def _percentile(counts: Sequence[int], bounds: Sequence[float], share: float) -> float | None:
    rank, lower = share * sum(counts), 0.0
    for count, upper in zip(counts, bounds, strict=True):
        if count and rank <= count:
            return lower + (upper - lower) * rank / count  # As if spread evenly in the bucket.
        rank, lower = rank - count, upper
    return None
