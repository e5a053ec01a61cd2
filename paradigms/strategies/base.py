"""The interface of a strategy, for those built in and for a user's own.

A strategy decides only whose turn is next. It has no threads and no clock: its methods are called
under one lock, and told the time. So it can be tested on a simulated clock.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol


class DeviceTerms(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def group(self) -> Hashable | None: ...
    @property
    def priority(self) -> float: ...
    @property
    def deadline(self) -> float | None: ...


class Waiting(Protocol):
    """A device that has work. Each is added once, and leaves by pick() or by remove()."""

    stage: int | None  # A strategy may set this to the stage that the turn should run.

    @property
    def device(self) -> DeviceTerms: ...
    @property
    def arrived_at(self) -> float:
        """When its oldest unfinished frame was read."""

    @property
    def backlog(self) -> int:
        """How many frames are in its mailbox. This can grow while it waits."""

    @property
    def runnable(self) -> tuple[int, ...]:
        """For each stage, how many items it could take now. A message hook is one stage."""


class StageFigures(Protocol):
    @property
    def cost(self) -> float:
        """Seconds for each item, lately; 0 until the stage has run."""

    @property
    def selectivity(self) -> float:
        """The share of items that it passes on, lately; 1 for the last stage."""


@dataclass(frozen=True)
class Tuning:
    """What a strategy is given when it is made."""

    ageing: float = 1.0  # Priority gained for each second of waiting.
    stages: Sequence[StageFigures] = ()  # Live figures of the longest pipeline, if there is one.


class Strategy(ABC):
    """Subclass this and define add(), pick() and remove(). None of them may block."""

    # One handler call a turn makes every pick exact. Longer turns are cheaper.
    one_call_per_turn: ClassVar[bool] = True

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning

    @abstractmethod
    def add(self, waiting: Waiting, now: float) -> None: ...

    @abstractmethod
    def pick(self, now: float) -> Waiting:
        """Remove and return the next. Only called while at least one waits."""

    @abstractmethod
    def remove(self, waiting: Waiting) -> None:
        """It has waited past --max-wait, and gets a turn without being picked."""

    def grew(self, waiting: Waiting, now: float) -> None:  # noqa: B027
        """More frames have arrived for one that waits. Costs nothing unless it is overridden."""
