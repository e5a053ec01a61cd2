"""Spread connections evenly over the processes that share a listening socket.

Left to the kernel, the process that wakes first takes nearly everything. So they accept in
rotation: of N places, place p holds the tickets p, p + N, p + 2N and so on, and uses one for each
connection. It may run ahead of the slowest of the others, but only by `lead` tickets.

    shared memory:  phase | each slot's next ticket, or AWAY | its oldest pending login's time

Each process writes only its own slot, with no lock. Tickets only rise, so a stale read errs towards
waiting. A process that holds up the queue is ignored until it accepts again.
"""

import mmap
import os
import sys
import tempfile
import time
from collections.abc import Callable
from enum import IntEnum
from typing import BinaryIO

from bucketwheel.fastcore.accepting import AcceptLock

WINDOW = 40  # Of any so many connections in a row,
MOST_SHARES = 1.5  # no place takes more than this many times its share.
STALL_SECONDS = 0.5
NO_PENDING_LOGIN = 0
AWAY = 0
CELL_BYTES = 8


class Phase(IntEnum):
    STARTING = 0  # Nobody accepts, or the first to start would take all that is queued.
    OPEN = 1
    CLOSING = 2  # The socket ends with those who hold it now, so they must empty its queue.


def quota(places: int) -> int:
    """The most that one place takes of WINDOW in a row. With many, a share has to be rounded up."""
    return max(int(MOST_SHARES * WINDOW / places), -(-WINDOW // places))


def greatest_lead(places: int) -> int:
    """The longer the lead, the larger the batches.

    One more than the quota spans quota * places tickets. The others can have used those within a
    lead of either end outside that span, and what remains must not fit in the window.
    """
    spare = (quota(places) * places - WINDOW) // 2  # Of the others' tickets, at each end.
    return spare + spare // max(places - 1, 1)


def new_balancer_file(slots: int) -> BinaryIO:
    """It has no name, and ends with the last process that has it."""
    # Even on Linux, some builds of Python have no memfd_create: conda-forge's, for one.
    with _memory_file() if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        file.truncate((1 + 2 * slots) * CELL_BYTES)
        return open(os.dup(file.fileno()), "rb+")


def _memory_file() -> BinaryIO:
    return open(os.memfd_create("bucketwheel-balancer"), "rb+")


class AcceptBalancer:
    """The shared memory. Only the supervisor sets the phase."""

    def __init__(self, fd: int) -> None:
        self._cells = memoryview(mmap.mmap(fd, 0)).cast("q")
        slots = len(self._cells) // 2
        self.tickets = self._cells[1 : 1 + slots]
        self.pending_logins = self._cells[1 + slots :]
        self.fd = fd

    @property
    def phase(self) -> Phase:
        return Phase(self._cells[0])

    def enter(self, phase: Phase) -> None:
        self._cells[0] = phase

    def vacate(self, slot: int) -> None:
        self.tickets[slot] = AWAY

    def clear(self, slot: int) -> None:
        """Its process has ended."""
        self.vacate(slot)
        self.pending_logins[slot] = NO_PENDING_LOGIN


class WorkerSlot:
    """One worker's slot. Any thread may retire() or publish pending logins; one does the rest.

    A process and its replacement have the same place, and separate slots.
    """

    def __init__(
        self,
        balancer: AcceptBalancer,
        number: int,
        place: int,
        places: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.is_retired = False
        self.number = number
        self.accept_lock = AcceptLock(balancer.fd, STALL_SECONDS)
        self._balancer = balancer
        self._places = places
        self._clock = clock
        self._lead = greatest_lead(places)
        self._ticket = places + place  # Never AWAY.
        self._passed_over: dict[int, int] = {}  # A slot, and the ticket that it was stuck at.
        self._last_seen: dict[int, int] = {}
        self._last_change = clock()

    @property
    def is_closing(self) -> bool:
        return self._balancer.phase == Phase.CLOSING

    def join_rotation(self) -> None:
        """Have the others leave this process its share, with no credit for the time it was away."""
        behind = max(self._balancer.tickets) - self._lead - self._places - self._ticket
        self.took(max(0, -(-behind // self._places)))

    def leave_rotation(self) -> None:
        self._balancer.vacate(self.number)

    def retire(self) -> None:
        self.is_retired = True

    def allowance(self) -> int:
        """How many it may accept now. Ask only while a connection waits."""
        if self.is_retired or self._balancer.phase == Phase.STARTING:
            self._last_change = self._clock()
            self.join_rotation()
            return 0
        self.join_rotation()
        others = self._others()
        if others != self._last_seen:
            self._last_seen, self._last_change = others, self._clock()
        if not others:
            return sys.maxsize
        last_allowed = min(others.values()) + self._lead
        if last_allowed >= self._ticket:
            self._last_seen = {}
            return (last_allowed - self._ticket) // self._places + 1
        if self._clock() - self._last_change > STALL_SECONDS:
            self._passed_over |= {
                slot: ticket
                for slot, ticket in others.items()
                if ticket + self._lead < self._ticket
            }
        return 0

    def took(self, count: int) -> None:
        self._ticket += count * self._places
        self._balancer.tickets[self.number] = AWAY if self.is_retired else self._ticket

    def publish_oldest_pending(self, accepted_at: int) -> None:
        self._balancer.pending_logins[self.number] = accepted_at

    def others_with_pending_logins(self, before: int) -> set[int]:
        times = enumerate(self._balancer.pending_logins)
        return {
            slot for slot, time in times if NO_PENDING_LOGIN < time < before and slot != self.number
        }

    def _others(self) -> dict[int, int]:
        return {
            slot: ticket
            for slot, ticket in enumerate(self._balancer.tickets)
            if slot != self.number and ticket not in (AWAY, self._passed_over.get(slot))
        }
