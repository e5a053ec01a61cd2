"""Make the workers of one port accept in turns, and claim logins in the order of their connections.

A device that sends, hangs up and reconnects without waiting has logins on several workers at once:

    1. Worker a accepts the first connection, and is slow to read it.
    2. Worker b accepts the second, and its hook accepts the login.
    3. If b claimed now, its frames would run first, and then the older login would supersede it.

So b first asks each worker that has an older pending login whether that is the same device. admit()
is for any thread, and the rest runs on the node's loop.
"""

import asyncio
import threading
import zlib
from collections import OrderedDict
from collections.abc import Collection, Coroutine, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from bucketwheel.fastcore.accepting import AcceptLock
from bucketwheel.fastcore.clock import now, now_ns
from bucketwheel.fastcore.inbound import Inbound
from bucketwheel.server.acceptor import AcceptPolicy
from bucketwheel.server.cluster.ownership.manager import ClusterOwnership
from bucketwheel.server.cluster.records import Member
from bucketwheel.server.cluster.rpc.calls import Call, CallError
from bucketwheel.server.cluster.rpc.peers import Peers
from bucketwheel.server.devices.connection import Connection
from bucketwheel.server.devices.connections import Connections
from bucketwheel.server.devices.listener import BoundListener
from bucketwheel.server.devices.login import EARLIER_LOGIN_SECONDS, Login
from bucketwheel.server.loop_calls import Inbox, cross
from bucketwheel.server.ownership import EngineParts
from bucketwheel.server.runtime import Runtime
from bucketwheel.server.supervisor.accept_balancer import NO_PENDING_LOGIN, WorkerSlot

NEVER_NS = 2**63 - 1
ANSWER_SECONDS = 1.0  # Then that worker is passed over, until it has answered.
SHORTEST_PAUSE_SECONDS = 0.001
LONGEST_PAUSE_SECONDS = 0.05
MARKS_IN_A_CALL = 40_000  # So that the question and its answer fit in a message.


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
    def __init__(
        self, slot: WorkerSlot, pending_logins: PendingLogins | None, unread_ports: Collection[int]
    ) -> None:
        """`pending_logins` is None if no app has a login, so that connections need no order.

        `unread_ports` are the UDP ports whose one socket is another worker's to read.
        """
        self._unread_ports = unread_ports
        self._slot = slot
        self._pending_logins = pending_logins

    def must_empty_queue(self, listener: BoundListener) -> bool:
        return self._slot.is_closing

    def may_receive(self, listener: BoundListener) -> bool:
        is_replaced = self._slot.is_retired and not self._slot.is_closing
        return not is_replaced and listener.port not in self._unread_ports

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


Oldest = list[tuple[int, int]]  # A mark, and when the first pending login with it was accepted.
PENDING_LOGINS = Call("newcomers", set[int], Oldest)


@dataclass(slots=True)
class _Waiter:
    login: Login
    login_hash: int
    id_hash: int
    hook_ahead: int = NEVER_NS  # When the connection whose hook it waits for was accepted.
    gives_up_at: float = 0

    def is_next(self, oldest: Mapping[int, int]) -> bool:
        """Whether it may claim now.

        It waits without limit behind a login with the same id, but only EARLIER_LOGIN_SECONDS
        behind a hook that has yet to return.
        """
        accepted_at = self.login.accepted_at
        hook_ahead = oldest.get(self.login_hash, NEVER_NS)
        if hook_ahead != self.hook_ahead:
            self.hook_ahead, self.gives_up_at = hook_ahead, now() + EARLIER_LOGIN_SECONDS
        if hook_ahead < accepted_at and now() < self.gives_up_at:
            return False
        return oldest.get(self.id_hash, NEVER_NS) >= accepted_at


class OrderedOwnership(ClusterOwnership):
    _connections: Connections  # Set by start().

    def __init__(self, peers: Peers, runtime: Runtime, pending_logins: PendingLogins) -> None:
        super().__init__(peers.node, runtime)
        self._peers = peers
        self._pending_logins = pending_logins
        self._taken: Inbox[_Waiter] = Inbox(self._node.calls)
        self._unanswered: set[int] = set()  # Leases.

    def start(self, parts: EngineParts) -> None:
        self._connections = parts.connections
        self._peers.answer(PENDING_LOGINS, self._answer)
        super().start(parts)

    def login_settled(self, connection: Connection) -> None:
        self._pending_logins.discard(connection)

    def connection_closed(self, connection: Connection) -> None:
        self._pending_logins.discard(connection)

    def admit(self, login: Login) -> None:
        pending = self._pending_logins.name(login.connection, login.id)
        login.accepted_at = pending.accepted_at
        login_hash = pending.inbound.last_login_hash
        assert login_hash is not None and pending.id_hash is not None
        self._taken.put(_Waiter(login, login_hash, pending.id_hash))

    def _background_work(self) -> list[Coroutine[Any, Any, None]]:
        return [*super()._background_work(), self._order_logins()]

    async def _order_logins(self) -> None:
        waiting: list[_Waiter] = []
        pause = SHORTEST_PAUSE_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause if waiting else None):
                    await self._taken.has_news.wait()
            waiting += self._taken.take_all()
            count = len(waiting)
            waiting = await self._claim_those_next(waiting)
            has_moved = len(waiting) < count
            pause = SHORTEST_PAUSE_SECONDS if has_moved else min(2 * pause, LONGEST_PAUSE_SECONDS)

    async def _claim_those_next(self, waiting: list[_Waiter]) -> list[_Waiter]:
        """Returns the rest."""
        oldest = await self._ask_siblings(waiting)
        rest = []
        for waiter in waiting:
            if waiter.is_next(oldest):
                super().admit(waiter.login)
            else:
                rest.append(waiter)
        return rest

    async def _ask_siblings(self, waiting: list[_Waiter]) -> dict[int, int]:
        newest = max((each.login.accepted_at for each in waiting), default=0)
        oldest: dict[int, int] = {}
        if not (slots := self._pending_logins.slot.others_with_pending_logins(before=newest)):
            return oldest
        # Ids last, so that a login whose hook returns between two calls is not missed.
        marks = [*{each.login_hash for each in waiting}, *{each.id_hash for each in waiting}]

        async def ask(member: Member) -> None:
            with suppress(CallError):  # It has gone or is in doubt, so it claims nothing now.
                for start in range(0, len(marks), MARKS_IN_A_CALL):
                    some = set(marks[start : start + MARKS_IN_A_CALL])
                    for mark, time in await self._peers.call(
                        member, PENDING_LOGINS, some, timeout=None
                    ):
                        oldest[mark] = min(time, oldest.get(mark, NEVER_NS))
            self._unanswered.remove(member.lease)

        asked = {
            member.lease: self._node.spawn(ask(member))
            for member in self._peers.workers()
            if member.slot in slots and member.lease not in self._unanswered
        }
        self._unanswered.update(asked)
        if asked:
            await asyncio.wait(asked.values(), timeout=ANSWER_SECONDS)
        return oldest

    async def _answer(self, marks: set[int]) -> Oldest:
        await cross(self._node.calls, self._runtime.loop_calls, self._connections.catch_up)
        return list(self._pending_logins.oldest_with(marks).items())
