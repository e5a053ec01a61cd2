"""How a worker accepts from the port that it shares: only its share, and in a known order."""

import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass

from bucketwheel.fastcore.accepting import Turnstile
from bucketwheel.fastcore.intake import Intake
from bucketwheel.server.acceptor import AcceptPolicy
from bucketwheel.server.clock import now_ns
from bucketwheel.server.devices.connection import Connection
from bucketwheel.server.supervisor.accept_balancer import NO_NEWCOMER, Seat


@dataclass(slots=True)
class Newcomer:
    accepted_at: int
    intake: Intake
    id_hash: int | None = None  # Once the hook has accepted it.

    @property
    def mark(self) -> int | None:
        """What is known of who it is. If two share a mark by chance, one only waits a moment."""
        return self.intake.last_login_hash if self.id_hash is None else self.id_hash


class Newcomers:
    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self._lock = threading.Lock()  # Guards the rest, and what the seat shows.
        self._oldest_first: OrderedDict[Connection, Newcomer] = OrderedDict()
        self._accepting_since = NO_NEWCOMER

    @contextmanager
    def arriving(self) -> Iterator[None]:
        """Around an accept and its add(), since another worker may take the next one meanwhile."""
        self._set_accepting_since(now_ns())
        try:
            yield
        finally:
            self._set_accepting_since(NO_NEWCOMER)

    def add(self, connection: Connection, accepted_at: int) -> None:
        with self._lock:
            self._oldest_first[connection] = Newcomer(accepted_at, connection._intake)

    def name(self, connection: Connection, id: str) -> Newcomer:
        with self._lock:
            newcomer = self._oldest_first[connection]
            newcomer.id_hash = zlib.crc32(id.encode(errors="surrogatepass"))
            return newcomer

    def discard(self, connection: Connection) -> None:
        with self._lock:
            if self._oldest_first.pop(connection, None):
                self._show_oldest()

    def oldest_with(self, marks: Set[int]) -> dict[int, int]:
        """For each of these marks that any has, when the first with it was accepted."""
        oldest: dict[int, int] = {}
        with self._lock:
            for newcomer in self._oldest_first.values():
                if (mark := newcomer.mark) is not None and mark in marks:
                    oldest.setdefault(mark, newcomer.accepted_at)
        return oldest

    def _set_accepting_since(self, time: int) -> None:
        with self._lock:
            self._accepting_since = time
            self._show_oldest()

    def _show_oldest(self) -> None:
        oldest = next(iter(self._oldest_first.values()), None)
        self.seat.show_newcomer(oldest.accepted_at if oldest else self._accepting_since)


class BalancedAccepting(AcceptPolicy):
    def __init__(self, seat: Seat, newcomers: Newcomers | None) -> None:
        """`newcomers` is None for an app with no login, whose connections need no order."""
        super().__init__(is_port_inherited=True)
        self._seat = seat
        self._newcomers = newcomers

    @property
    def must_empty_queue(self) -> bool:
        return self._seat.is_closing

    def resumed(self) -> None:
        self._seat.sit()

    def paused(self) -> None:
        self._seat.step_aside()

    def allowance(self) -> int:
        return self._seat.allowance()

    def used_allowance(self, count: int) -> None:
        self._seat.took(count)

    @contextmanager
    def accepting(self) -> Iterator[Turnstile | None]:
        if self._newcomers is None:
            yield None
        else:
            with self._newcomers.arriving():
                yield self._seat.turnstile

    def accepted(self, connection: Connection, accepted_at: int) -> None:
        if self._newcomers is not None:
            self._newcomers.add(connection, accepted_at)
