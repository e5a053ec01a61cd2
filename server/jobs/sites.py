"""A site is a runner as the scheduler sees it. Only the scheduler's thread uses one.

A single server has one site, with the id 0. In a cluster each node is one, and its id is its lease.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from bucketwheel.server.jobs.messages import Order
from bucketwheel.server.jobs.placement import Dispatch, Homes, Place
from bucketwheel.server.jobs.templates import Key

REST_SECONDS = 0.25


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
class Atlas:
    """All that decides where a partition goes."""

    locate: Callable[[str], int | None]  # The site that a device is at, if it may be online.
    dispatch: Dispatch | None
    digest: Callable[[tuple[str, Key]], int] = hash  # Of a template's name and a key.
    sites: dict[int, Site] = field(default_factory=dict)
    homes: Homes[Place] = field(default_factory=Homes)
