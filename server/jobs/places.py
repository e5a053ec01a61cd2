"""Where a partition runs. Only the scheduler's thread calls.

A place is one of the job threads, and None stands for whichever is free first. A template's key
belongs to the place that first ran it. Unlike a hash, that never puts a new key behind a slow one.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from bucketwheel.server.jobs.templates import Key

Place = int | None
Dispatch = Callable[[str, Key, Sequence[int]], Place]

KEYS_REMEMBERED = 100_000  # Past this, the key that ran longest ago may move.


class Places:
    def __init__(self, places: Sequence[int], dispatch: Dispatch | None) -> None:
        self._places = places
        self._dispatch = dispatch
        self._homes: OrderedDict[int, int] = OrderedDict()  # By the key's hash, which is small.

    def dispatched(self, name: str, key: Key) -> Place:
        """The choice of the app's hook. Raises what that raises."""
        place = None if self._dispatch is None else self._dispatch(name, key, self._places)
        if place is not None and (type(place) is not int or place not in self._places):
            raise ValueError(f"it must return None or one of {self._places}, not {place!r:.80}")
        return place

    def home(self, name: str, key: Key) -> Place:
        return self._homes.get(hash((name, key)))

    def settle(self, name: str, key: Key, place: int) -> None:
        hashed = hash((name, key))
        self._homes[hashed] = place
        self._homes.move_to_end(hashed)
        if len(self._homes) > KEYS_REMEMBERED:
            self._homes.popitem(last=False)
