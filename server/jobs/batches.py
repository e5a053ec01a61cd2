"""Cut a stream of things into lists that are bounded in bytes, for a call, a page or a write."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batches(things: Iterable[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """In order. One that is larger than `most` gets a list to itself."""
    batch: list[T] = []
    total = 0
    for thing in things:
        taken = size(thing)
        if batch and total + taken > most:
            yield batch
            batch, total = [], 0
        batch.append(thing)
        total += taken
    if batch:
        yield batch
