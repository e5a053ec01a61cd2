"""Run a scheduler for as long as this node leads. All but close() is for the node's loop.

Each leader epoch has a thread, which opens the store and then runs the scheduler. Any failure of
the store is handled like a change of leader: read it again, and ask the nodes what they hold.
"""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable, Set
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import Struct

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.cluster.jobs.channel import (
    NOT_LEADER,
    ORDERS,
    REPORTS,
    LeaderEpoch,
    MessageStream,
    Orders,
    Reports,
)
from bucketwheel.server.cluster.lease import LeaseObserver
from bucketwheel.server.cluster.node import Node
from bucketwheel.server.cluster.records import Member
from bucketwheel.server.cluster.rpc.calls import Call, CallError
from bucketwheel.server.cluster.rpc.peers import Peers
from bucketwheel.server.cluster.store import LeaseGone, Put, StoreError, Transaction
from bucketwheel.server.errors import RequestError, StartupError
from bucketwheel.server.jobs.messages import Draft, Order, Request, answer_without_jobs
from bucketwheel.server.jobs.model import STATUSES, JobError, LeadershipLost
from bucketwheel.server.jobs.placement import Dispatch, Placement, Site, lasting_digest
from bucketwheel.server.jobs.scheduler import JOIN_SECONDS, RequestHandler, Scheduler
from bucketwheel.server.jobs.store import Store
from bucketwheel.server.logs import log
from bucketwheel.server.loop_calls import result_of

TICK_SECONDS = 0.25  # A lease becomes doubtful by time alone, with no event to wait for.
HEARTBEATS = 8  # In the time of one lease.
IN_DOUBT = 504
PREFIX = "jobs/up-since/"


class JobRequest(Struct, array_like=True):
    request: Request


ASK = Call("jobs.ask", JobRequest, object)

# Given a term and whether to make the store if there is none. None if there is none.
OpenStore = Callable[[int, bool], Store | None]


@dataclass
class Link:
    site: Site
    channel: MessageStream[Order]
    health: dict[str, bool]  # As the scheduler was last told.


class JobLeader:
    def __init__(
        self,
        peers: Peers,
        open_store: OpenStore,
        dispatch: Dispatch | None,
        *,
        has_jobs: bool,
        has_job_done: bool,
    ) -> None:
        self._peers = peers
        self._node = node = peers.node
        self._open_store = open_store
        self._dispatch = dispatch
        self._has_jobs = has_jobs  # Or another node has, and has submitted one.
        self._has_job_done = has_job_done
        self._uptime = Uptime(node)
        self._serials = itertools.count()
        self._is_closed = False
        self._leader_epoch = LeaderEpoch(0, 0)
        self._thread: threading.Thread | None = None
        self._scheduler: Scheduler | None = None
        self._request_handler: RequestHandler | None = None
        self._links: dict[int, Link] = {}  # By lease.
        self._empty_term = 0  # One in which there was no store, and none was wanted.
        self._pause_cause = ""
        for table in node.nodes, node.leader_keys, node.grace.leases:
            table.listeners.append(lambda _: self._review())
        node.devices.listeners.append(self._devices_claimed)
        peers.answer(ASK, self._answer)
        peers.answer(REPORTS, self._take)
        node.spawn(self._keep())

    def close(self) -> None:
        """From another thread. Blocks until what the scheduler has heard is stored."""
        self._is_closed = True
        if scheduler := self._scheduler:
            scheduler.close()
        if thread := self._thread:
            thread.join(JOIN_SECONDS)

    async def _keep(self) -> None:
        while not self._is_closed:
            self._review()
            await asyncio.sleep(TICK_SECONDS)

    def _review(self) -> None:
        term = self._node.term
        if self._scheduler is not None:
            if term == self._leader_epoch.term and not self._is_closed:
                self._link_members(self._scheduler)
            else:
                self._scheduler.close()
        elif term and term != self._empty_term and not (self._thread or self._is_closed):
            self._leader_epoch = LeaderEpoch(term, next(self._serials))
            thread = NamedThread("job-scheduler", self._lead)
            try:
                thread.start()
                self._thread = thread
            except RuntimeError as error:
                log.warning("cannot start the jobs' scheduler: %s", error)

    def _lead(self) -> None:
        """The thread of one leader epoch."""
        term, is_wanted = self._leader_epoch.term, self._has_jobs
        try:
            if (store := self._open_store(term, is_wanted)) is None:
                self._empty_term = term
                return
            with closing(store):
                placement = Placement(self._locate, self._dispatch, lasting_digest)
                up_since = self._node.run(self._uptime.since)
                scheduler = Scheduler(store, placement, up_since, has_job_done=self._has_job_done)
                self._node.run(partial(self._start_leading, scheduler))
                scheduler.serve()
        except (LeadershipLost, JobError, StartupError, StoreError) as error:
            self._pause_cause = str(error)
            if self._node.term == term:
                log.error("jobs are paused: %s", error)
        except Exception as error:
            self._pause_cause = repr(error)
            log.exception("jobs are paused: the scheduler failed")
        finally:
            self._node.calls.call(self._stop_leading)

    async def _start_leading(self, scheduler: Scheduler) -> None:
        """Add the sites before the first round, which takes work at unknown sites for orphaned."""
        self._scheduler, self._request_handler, self._pause_cause = (
            scheduler,
            RequestHandler(scheduler),
            "",
        )
        self._link_members(scheduler)
        self._review()

    def _stop_leading(self) -> None:
        for link in self._links.values():
            link.channel.close()
        self._links.clear()
        self._thread = self._scheduler = self._request_handler = None
        if self._has_jobs:
            self._empty_term = 0

    def _link_members(self, scheduler: Scheduler) -> None:
        members, ended = self._node.members, self._node.grace.ended
        for lease in self._links.keys() - members.keys() - ended.keys():
            link = self._links.pop(lease)
            link.channel.close()
            scheduler.post(partial(scheduler.remove_site, link.site))
        for lease, member in members.items():
            if lease not in self._links and member.state != "starting":
                self._links[lease] = self._link(member, scheduler)
            if member.state == "draining":
                self._tell(self._links[lease], scheduler, is_closing=True)
        # A lease in its grace period gets no work, and its partitions are not repeated yet.
        for lease, member in ended.items():
            if lease not in self._links:
                self._links[lease] = self._link(member, scheduler)
            self._links[lease].channel.close()
            self._tell(self._links[lease], scheduler, is_lost=True)

    def _link(self, member: Member, scheduler: Scheduler) -> Link:
        leader_epoch = self._leader_epoch

        async def deliver(first: int, orders: list[Order]) -> None:
            await self._peers.call(member, ORDERS, Orders(leader_epoch, first, orders))

        def note(error: CallError | None) -> None:
            is_lost = channel.seconds_failing > member.lease_seconds
            if is_lost:
                log.error("a node is given no partitions: %s", error)
            self._tell(link, scheduler, is_silent=channel.is_failing, is_lost=is_lost)

        heartbeat = member.lease_seconds / HEARTBEATS
        channel = MessageStream(self._node, deliver, heartbeat=heartbeat, on_result=note)
        link = Link(Site(member.lease, member.name, member.job_threads, channel.send), channel, {})
        scheduler.post(partial(scheduler.add_site, link.site))
        return link

    def _tell(self, link: Link, scheduler: Scheduler, **health: bool) -> None:
        if not health.items() <= link.health.items():
            link.health |= health
            scheduler.post(partial(scheduler.update_site, link.site, **health))

    def _devices_claimed(self, ids: Set[str]) -> None:
        if self._scheduler is not None:
            self._scheduler.devices_arrived(ids)

    def _locate(self, id: str) -> int | None:
        holder = self._node.holder_of(id)
        return None if holder is None else holder.lease

    async def _take(self, reports: Reports) -> None:
        link = self._links.get(reports.lease)
        if not (link and self._scheduler and reports.leader_epoch == self._leader_epoch):
            raise RequestError(f"node {self._node.name} no longer leads", NOT_LEADER)
        for report in reports.messages[link.channel.count_in(reports.first, len(reports.messages))]:
            self._scheduler.hear(link.site, report)

    async def _answer(self, asking: JobRequest) -> Any:
        request = asking.request
        if isinstance(request, Draft) and not self._has_jobs:
            self._has_jobs, self._empty_term = True, 0
            self._review()
        try:
            if self._node.term == self._empty_term and not self._has_jobs:
                return answer_without_jobs(request)
            if not (
                self._scheduler
                and self._request_handler
                and self._node.term == self._leader_epoch.term
            ):
                why = self._pause_cause or "it has not taken up the jobs"
                raise RequestError(f"node {self._node.name} cannot answer: {why}", NOT_LEADER)
            if isinstance(request, Draft) and request.site not in self._links:
                # It may be the only one with the template.
                raise RequestError(f"node {self._node.name} does not know this node", NOT_LEADER)
            outcome = self._scheduler.ask(partial(self._request_handler.answer, request))
            return await result_of(outcome, self._node.calls)
        except JobError as error:
            raise RequestError(str(error), STATUSES[type(error)]) from None
        except LeadershipLost:
            raise RequestError(f"node {self._node.name} stopped leading", IN_DOUBT) from None


class Uptime(LeaseObserver):
    """Since when the cluster has had any node up. Each keeps a copy, which ends with its lease."""

    def __init__(self, node: Node) -> None:
        self._node = node
        node.lease.observers.append(self)
        self.lease_replaced()

    async def since(self) -> float:
        """In Unix seconds. Raises StoreError."""
        if not (lease := self._node.lease.id):
            raise LeaseGone("the lease has ended")
        entries = await self._node.store.read(PREFIX)
        since = min((float(each.value) for each in entries), default=time.time())
        ours = Put(f"{PREFIX}{lease}", repr(since).encode(), lease)
        if all(each.key != ours.key for each in entries):
            await self._node.store.transact([Transaction({}, [ours])])
        return since

    def lease_replaced(self) -> None:
        self._node.spawn(self._copy())

    async def _copy(self) -> None:
        with suppress(StoreError):  # The others have it too, and a leader looks again.
            await self.since()
