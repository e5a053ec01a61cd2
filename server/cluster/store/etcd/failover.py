"""Which member of etcd is asked, for how long, and what happens when it does not answer.

All calls go to one member, until another answers where it did not. A call that may be repeated is
put to the next member as well whenever it has waited a moment, and the first answer counts: so a
frozen member costs only that moment, and a slow etcd is never given up on early. A call that may
not be repeated is sent again only if it surely did nothing.
"""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Self, TypeVar

import aiohttp

from bucketwheel.server.cluster.store import StoreError, Unreachable
from bucketwheel.server.cluster.store.etcd.member import EtcdMember
from bucketwheel.server.cluster.store.etcd.messages import Absent, Answer, NotDone, Unfit
from bucketwheel.server.logs import log

A = TypeVar("A", bound=Answer)

CHECK_SECONDS = 0.5  # Between checks on the member in use.
PAUSE_SECONDS = 0.05  # Between tries, once every member has failed.


@dataclass(frozen=True)
class EtcdTimeouts:
    """In seconds."""

    moment: float  # Until another member is asked as well.
    member: float  # Until a silent member is left.
    call: float  # Until a call is Unreachable.

    @classmethod
    def for_lease(cls, lease: int) -> Self:
        return cls(min(lease / 10, 1), min(max(lease / 4, 1), 2), min(max(lease, 4), 10))


class CallSlots:
    """Bounds how many calls of one kind are under way, and how long the rest wait."""

    def __init__(self, at_once: int, seconds: float) -> None:
        self._free = asyncio.Semaphore(at_once)
        self._seconds = seconds

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._seconds):
                await self._free.acquire()
        except TimeoutError:
            raise Unreachable("too many calls are waiting for etcd") from None
        try:
            yield
        finally:
            self._free.release()


class Failover:
    def __init__(
        self, members: Sequence[EtcdMember], twins: Sequence[EtcdMember], timeouts: EtcdTimeouts
    ) -> None:
        """`twins` are second clients of the same members, which only the health checks use."""
        self.members = members
        self._twins = dict(zip(members, twins, strict=True))
        self.timeouts = timeouts
        self.current = members[0]
        self._term = 0
        self._sent_once: set[asyncio.Timeout] = set()
        self._streams: set[aiohttp.ClientResponse] = set()

    async def ask(self, attempt: Callable[[EtcdMember], Awaitable[A]], is_heavy: bool = False) -> A:
        """Return the first answer to a call that may be made many times, even at once."""
        first = self.current
        turns = itertools.islice(itertools.cycle(self.members), self.members.index(first), None)
        moment = self.timeouts.member if is_heavy else self.timeouts.moment
        clock = asyncio.get_running_loop().time
        deadline = clock() + self.timeouts.call
        under_way: dict[asyncio.Future[A], EtcdMember] = {}
        failures: dict[EtcdMember, StoreError] = {}
        try:
            while (left := deadline - clock()) > 0:
                member = next(turns)
                under_way[asyncio.ensure_future(attempt(member))] = member
                done, _ = await asyncio.wait(
                    under_way, timeout=min(moment, left), return_when=asyncio.FIRST_COMPLETED
                )
                for task in done:
                    member = under_way.pop(task)
                    try:
                        answer = task.result()
                    except (Unreachable, Unfit) as error:
                        failures[member] = error
                        continue
                    if self.current is first:  # Or else another call has moved on since.
                        self._use(member)
                    self._note_term(answer.header.raft_term)
                    return answer
                if all(isinstance(failures.get(each), Absent | Unfit) for each in self.members):
                    break
                if done and len(failures) == len(self.members):
                    await asyncio.sleep(PAUSE_SECONDS)
        finally:
            for task in under_way:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
        raise self._summed_up(failures)

    async def ask_once(self, attempt: Callable[[EtcdMember], Awaitable[A]]) -> A:
        """Return the answer to a call that must not be made twice."""
        deadline = asyncio.get_running_loop().time() + self.timeouts.call
        try:
            while True:
                with suppress(NotDone):
                    return await self._send_once(attempt, deadline)
                async with asyncio.timeout_at(deadline):
                    await asyncio.sleep(PAUSE_SECONDS)
                    await self.find()
        except TimeoutError:
            raise Unreachable("etcd did not say in time whether it made the change") from None

    async def find(self) -> Answer:
        """Settle on a member that is in touch with a majority."""
        return await self.ask(EtcdMember.confirm)

    async def stream(self, path: str, request: object, kind: type[A]) -> AsyncGenerator[A, None]:
        """Yield the answers of the member in use. Raises Unreachable once it is in doubt."""
        member = self.current
        try:
            async with asyncio.timeout(self.timeouts.member):
                await self._twins[member].confirm()  # So that its connection is the older.
                stream = await member.open(path, request)
        except TimeoutError:
            raise Unreachable(f"etcd at {member.url} did not answer") from None
        self._streams.add(stream)
        try:
            if member is not self.current:
                stream.close()
            async with aclosing(member.answers(stream, kind)) as answers:
                async for answer in answers:
                    yield answer
        finally:
            self._streams.discard(stream)

    async def keep_checking(self) -> None:
        """Find out that the member in use has gone silent, even if only a watch is waiting on it.

        A twin's connection is as old as the watch's, so a break that spares new ones is noticed.
        """
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            member = self.current
            try:
                async with asyncio.timeout(self.timeouts.member):
                    answer = await self._twins[member].confirm()
                self._note_term(answer.header.raft_term)
            except (TimeoutError, StoreError):
                if member is self.current:
                    self._end_streams()
                    with suppress(StoreError):
                        await self.find()

    async def _send_once(self, attempt: Callable[[EtcdMember], Awaitable[A]], deadline: float) -> A:
        async with asyncio.timeout_at(deadline) as limit:
            self._sent_once.add(limit)
            try:
                return await attempt(self.current)
            finally:
                self._sent_once.remove(limit)

    def _use(self, member: EtcdMember) -> None:
        if member is not self.current:
            log.info("now using etcd at %s, in place of %s", member.url, self.current.url)
            self.current = member
            self._end_streams()
            self._hurry()

    def _note_term(self, term: int) -> None:
        if term > self._term:
            self._term = term
            self._hurry()  # What was on its way to the old leader is lost, and etcd does not say.

    def _hurry(self) -> None:
        """Calls that cannot be repeated are now unlikely to be answered: let their callers know."""
        soon = asyncio.get_running_loop().time() + self.timeouts.member
        for limit in self._sent_once:
            if not limit.expired():
                limit.reschedule(min(limit.when() or soon, soon))

    def _end_streams(self) -> None:
        for stream in self._streams:
            stream.close()

    def _summed_up(self, failures: dict[EtcdMember, StoreError]) -> StoreError:
        if all(isinstance(failures.get(each), Unfit) for each in self.members):
            return failures[self.members[0]]
        causes = [failures.get(each, f"etcd at {each.url} did not answer") for each in self.members]
        return Unreachable("; ".join(map(str, causes)))
