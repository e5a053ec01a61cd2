"""Which of a job's waiting partitions are in hand, and what each waits for. It does no I/O.

It holds only numbers: a byte for each partition, and four more for one that is in a line.
"""

from array import array
from collections import deque
from collections.abc import Container, Iterator

from bucketwheel.server.jobs.places import Place

STORED, IN_HAND, PARKED = range(3)  # A parked one waits for its device.


class Line:
    """First in, first out."""

    def __init__(self) -> None:
        self._back, self._front = array("I"), array("I")  # The front one is reversed.

    def __bool__(self) -> bool:
        return bool(self._front or self._back)

    def add(self, number: int) -> None:
        self._back.append(number)

    def take(self) -> int:
        if not self._front:
            self._back.reverse()
            self._front, self._back = self._back, self._front
        return self._front.pop()


class Backlog:
    def __init__(self, total: int) -> None:
        self.marks = bytearray(total)
        self.scanned = 0  # The store has been read up to this number.
        self.parked = 0
        self._lines: dict[Place, Line] = {}  # The one served longest ago comes first.
        self._pausing: deque[tuple[float, int, Place]] = deque()

    def line_up(self, number: int, place: Place) -> None:
        self._mark(number, IN_HAND)
        if place not in self._lines:
            self._lines[place] = Line()
        self._lines[place].add(number)

    def pause(self, number: int, place: Place, until: float) -> None:
        self._pausing.append((until, number, place))

    def park(self, number: int) -> None:
        self._mark(number, PARKED)

    def release(self, number: int) -> None:
        self._mark(number, STORED)

    def each_parked(self) -> Iterator[int]:
        number = -1
        while self.parked and (number := self.marks.find(PARKED, number + 1)) >= 0:
            yield number

    def take(self, most: int, busy: Container[Place], now: float) -> dict[int, Place]:
        """The next for each place that is not busy, and any number that may run anywhere."""
        while self._pausing and self._pausing[0][0] <= now:
            self.line_up(*self._pausing.popleft()[1:])
        taken: dict[int, Place] = {}
        for place in list(self._lines):
            if len(taken) >= most:
                break
            if place is None or place not in busy:
                line = self._lines.pop(place)
                taken[line.take()] = place
                while place is None and line and len(taken) < most:
                    taken[line.take()] = place
                if line:
                    self._lines[place] = line
        return taken

    def _mark(self, number: int, mark: int) -> None:
        self.parked += (mark == PARKED) - (self.marks[number] == PARKED)
        self.marks[number] = mark
