"""The queues of a job's waiting partitions, and what each waits for. It does no I/O.

It holds only numbers: a byte for each partition, and four more for one that is queued.
"""

from array import array
from collections import deque
from collections.abc import Container, Iterable, Iterator

from bucketwheel.server.jobs.placement import Place
from bucketwheel.server.jobs.templates import Key

# A PARKED partition waits for its device, and may expire. A DETAINED one's device is on a draining
# node, so it waits for the device to move, and does not expire.
STORED, QUEUED, PARKED, DETAINED = range(4)


class NumberQueue:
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
        self.parked = 0  # Or detained.
        self._queues: dict[Place, NumberQueue] = {}  # The one served longest ago comes first.
        self._pausing: deque[tuple[float, int, Key]] = deque()

    def start_over(self, offered: Iterable[int]) -> None:
        """Put back all but those offered or pausing, to be scanned and given a place again."""
        self.marks = bytearray(len(self.marks))
        self.scanned = self.parked = 0
        self._queues.clear()
        for number in *offered, *(number for _, number, _ in self._pausing):
            self.marks[number] = QUEUED

    def enqueue(self, number: int, place: Place) -> None:
        self._mark(number, QUEUED)
        if place not in self._queues:
            self._queues[place] = NumberQueue()
        self._queues[place].add(number)

    def pause(self, number: int, key: Key, until: float) -> None:
        self._pausing.append((until, number, key))

    def each_due(self, now: float) -> Iterator[tuple[int, Key]]:
        while self._pausing and self._pausing[0][0] <= now:
            yield self._pausing.popleft()[1:]

    def park(self, number: int, *, is_detained: bool = False) -> None:
        self._mark(number, DETAINED if is_detained else PARKED)

    def release(self, number: int) -> None:
        self._mark(number, STORED)

    def awaits_device(self, number: int, is_late: bool) -> bool:
        return self.marks[number] >= (DETAINED if is_late else PARKED)

    def each_parked(self) -> Iterator[int]:
        number = -1
        while self.parked and (number := self.marks.find(PARKED, number + 1)) >= 0:
            yield number

    def take(self, most: int, busy: Container[object], room: dict[int, int]) -> dict[int, Place]:
        """The next for each thread that is not busy, and any number that may run on any.

        Those bound for a site use up its `room`.
        """
        taken: dict[int, Place] = {}
        for place in list(self._queues):
            if (wanted := most - len(taken)) <= 0:
                break
            if place.site is not None:
                wanted = min(wanted, room.get(place.site, 0))
            if place.thread is not None:
                wanted = min(wanted, int(place not in busy))
            if wanted <= 0:
                continue
            line, before = self._queues.pop(place), len(taken)
            while line and len(taken) < before + wanted:
                taken[line.take()] = place
            if place.site is not None:
                room[place.site] -= len(taken) - before
            if line:
                self._queues[place] = line
        return taken

    def _mark(self, number: int, mark: int) -> None:
        self.parked += (mark >= PARKED) - (self.marks[number] >= PARKED)
        self.marks[number] = mark
