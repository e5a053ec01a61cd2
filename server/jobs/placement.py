"""Where a partition runs. It does no I/O.

A place is one job thread at one site. A template's key belongs to the place that first ran it.
Unlike a hash, that never puts a new key behind a slow one, and no key moves when a node joins.
"""

import time
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from hashlib import blake2b
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, TypeVar

from bucketwheel.server.jobs.messages import Order
from bucketwheel.server.jobs.model import Key

KEYS_REMEMBERED = 100_000  # Past this, the key that ran longest ago may move.

T = TypeVar("T")
REST_SECONDS = 0.25


class Place(NamedTuple):
    """None stands for whichever is free first."""

    site: int | None = None
    thread: int | None = None


ANYWHERE = Place()


class ThreadGroup(Protocol):
    id: int
    name: str
    threads: int


class Places(Sequence[int]):
    """What a dispatch hook chooses among: numbers from 0, node by node in order of name."""

    def __init__(self, sites: Sequence[ThreadGroup]) -> None:
        self._sites = sorted(sites, key=lambda site: site.name)
        self._firsts = [0, *accumulate(site.threads for site in self._sites)]
        self._numbers = range(self._firsts[-1])

    def node_of(self, place: int) -> str:
        """The name of the place's node, which is "" outside a cluster."""
        return self._sites[self._index(place)].name

    def on(self, node: str) -> range:
        """The places of the node with this name: none, if it is not among them."""
        for index, site in enumerate(self._sites):
            if site.name == node:
                return range(*self._firsts[index : index + 2])
        return range(0)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return self._numbers[index]

    def __contains__(self, place: object) -> bool:
        return place in self._numbers

    def __repr__(self) -> str:
        return repr(self._numbers)

    def _index(self, place: int) -> int:
        return bisect_right(self._firsts, self._numbers.index(place)) - 1


Dispatch = Callable[[str, Key, Places], int | None]


def dispatched(dispatch: Dispatch, name: str, key: Key, places: Places) -> Place | None:
    """The choice of the app's hook. Raises what that raises."""
    if (number := dispatch(name, key, places)) is None:
        return None
    if type(number) is not int or number not in places:
        raise ValueError(f"it must return None or one of {places}, not {number!r:.80}")
    index = places._index(number)
    return Place(places._sites[index].id, number - places._firsts[index])


def lasting_digest(named_key: tuple[str, Key]) -> int:
    """Small, and unlike hash() the same in every process."""
    return int.from_bytes(blake2b(ascii(named_key).encode(), digest_size=7).digest())


class KeyAffinity(OrderedDict[int, T]):
    """By a key's digest."""

    def settle(self, digest: int, home: T) -> None:
        self[digest] = home
        self.move_to_end(digest)
        if len(self) > KEYS_REMEMBERED:
            self.popitem(last=False)


@dataclass(eq=False)
class Site:
    id: int
    name: str
    threads: int
    send: Callable[[Order], object]  # Never blocks.
    has_greeted: bool = False
    is_closing: bool = False
    is_silent: bool = False  # Calls to it are failing,
    is_lost: bool = False  # and have been for as long as a lease.
    rests_until: float = 0
    load: int = 0  # Offers that have not ended.
    last_token: int = 0

    def __post_init__(self) -> None:
        self.place = cache(lambda thread: Place(self.id, thread))  # One each, for all its keys.

    @property
    def is_open(self) -> bool:
        """Whether work may wait for it."""
        return not (self.is_closing or self.is_lost)

    @property
    def is_ready(self) -> bool:
        """Whether it may be offered any now."""
        return self.has_greeted and not self.is_silent and time.monotonic() >= self.rests_until

    def rest(self) -> None:
        self.rests_until = time.monotonic() + REST_SECONDS


@dataclass
class Placement:
    """All that decides where a partition goes."""

    locate: Callable[[str], int | None]  # The site that a device is at, if it may be online.
    dispatch: Dispatch | None
    digest: Callable[[tuple[str, Key]], int] = hash  # Of a template's name and a key.
    sites: dict[int, Site] = field(default_factory=dict)
    homes: KeyAffinity[Place] = field(default_factory=KeyAffinity)
