"""How a worker accepts from the port that it shares: only its share, and in a known order."""

import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass

from bucketwheel.fastcore.accepting import AcceptLock
from bucketwheel.fastcore.clock import now_ns
from bucketwheel.fastcore.inbound import Inbound
from bucketwheel.server.acceptor import AcceptPolicy
from bucketwheel.server.devices.connection import Connection
from bucketwheel.server.supervisor.accept_balancer import NO_PENDING_LOGIN, WorkerSlot


@dataclass(slots=True)
class PendingLogin:
    accepted_at: int
    inbound: Inbound
    id_hash: int | None = None  # Once the hook has accepted it.

    @property
    def mark(self) -> int | None:
        """A hash of its id, or else of its login's bytes. A collision only delays a login."""
        return self.inbound.last_login_hash if self.id_hash is None else self.id_hash


class PendingLogins:
    def __init__(self, slot: WorkerSlot) -> None:
        self.slot = slot
        self._lock = threading.Lock()  # Guards the rest, and what the slot publishes.
        self._oldest_first: OrderedDict[Connection, PendingLogin] = OrderedDict()
        self._accepting_since = NO_PENDING_LOGIN

    @contextmanager
    def arriving(self) -> Iterator[None]:
        """Around an accept and its add(), since another worker may take the next one meanwhile."""
        self._set_accepting_since(now_ns())
        try:
            yield
        finally:
            self._set_accepting_since(NO_PENDING_LOGIN)

    def add(self, connection: Connection, accepted_at: int) -> None:
        with self._lock:
            self._oldest_first[connection] = PendingLogin(accepted_at, connection._inbound)

    def name(self, connection: Connection, id: str) -> PendingLogin:
        with self._lock:
            pending = self._oldest_first[connection]
            pending.id_hash = zlib.crc32(id.encode(errors="surrogatepass"))
            return pending

    def discard(self, connection: Connection) -> None:
        with self._lock:
            if self._oldest_first.pop(connection, None):
                self._show_oldest()

    def oldest_with(self, marks: Set[int]) -> dict[int, int]:
        """For each of these marks that any has, when the first with it was accepted."""
        oldest: dict[int, int] = {}
        with self._lock:
            for pending in self._oldest_first.values():
                if (mark := pending.mark) is not None and mark in marks:
                    oldest.setdefault(mark, pending.accepted_at)
        return oldest

    def _set_accepting_since(self, time: int) -> None:
        with self._lock:
            self._accepting_since = time
            self._show_oldest()

    def _show_oldest(self) -> None:
        oldest = next(iter(self._oldest_first.values()), None)
        self.slot.publish_oldest_pending(oldest.accepted_at if oldest else self._accepting_since)


class BalancedAccepting(AcceptPolicy):
    def __init__(self, slot: WorkerSlot, pending_logins: PendingLogins | None) -> None:
        """`pending_logins` is None for an app with no login, whose connections need no order."""
        super().__init__(is_port_inherited=True)
        self._slot = slot
        self._pending_logins = pending_logins

    @property
    def must_empty_queue(self) -> bool:
        return self._slot.is_closing

    def resumed(self) -> None:
        self._slot.join_rotation()

    def paused(self) -> None:
        self._slot.leave_rotation()

    def allowance(self) -> int:
        return self._slot.allowance()

    def used_allowance(self, count: int) -> None:
        self._slot.took(count)

    @contextmanager
    def accepting(self) -> Iterator[AcceptLock | None]:
        if self._pending_logins is None:
            yield None
        else:
            with self._pending_logins.arriving():
                yield self._slot.accept_lock

    def accepted(self, connection: Connection, accepted_at: int) -> None:
        if self._pending_logins is not None:
            self._pending_logins.add(connection, accepted_at)
