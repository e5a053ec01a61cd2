"""The jobs of a node. Its requests go to the leader, and its runner serves the leader.

any node                   the leader (leader.py)                 every node (Follower)
ClusterSchedulerClient --requests-->  RequestHandler, Scheduler  <--channel.py-->  JobRunner
                                         |
                   jobs/store.py, or etcd_store.py with --etcd
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from bucketwheel.server.cluster.admin_backend import list_all
from bucketwheel.server.cluster.admin_known import ClusterDevices
from bucketwheel.server.cluster.jobs.channel import NOT_LEADER, Follower
from bucketwheel.server.cluster.jobs.etcd_store import EtcdJobStore
from bucketwheel.server.cluster.jobs.journal import Journal, read_head
from bucketwheel.server.cluster.jobs.leader import ASK, IN_DOUBT, JobLeader, JobRequest
from bucketwheel.server.cluster.node import Node
from bucketwheel.server.cluster.rpc.calls import CallError, NoAnswer, NotDelivered
from bucketwheel.server.cluster.rpc.peers import Peers, causes
from bucketwheel.server.cluster.store import StoreError
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.registry import Registry
from bucketwheel.server.errors import RequestError, StartupError
from bucketwheel.server.jobs import messages
from bucketwheel.server.jobs.messages import Request
from bucketwheel.server.jobs.model import STATUSES, STOPPING, Groups, Lives, Unavailable
from bucketwheel.server.jobs.runner import JobRunner, RunnerContext
from bucketwheel.server.jobs.scheduler_client import SchedulerClient
from bucketwheel.server.jobs.store import DATABASE_FILE, Store, check_folder
from bucketwheel.server.known.records import DeviceQuery

TAKEOVER_SECONDS = 10.0  # A request waits this long for a leader, after a dead one's two leases.
BRIEF_SECONDS = 1.0  # For a request that is not worth waiting for a leader.
RETRY_SECONDS = 0.02
ERRORS = {status: kind for kind, status in STATUSES.items()}


class ClusterSchedulerClient(SchedulerClient):
    _folder: Path | None  # These are set by opened(),
    _is_in_folder: bool
    _peers: Peers  # these by join(),
    _node: Node
    _runner: JobRunner  # and these by start().
    _leader: JobLeader | None = None

    @contextmanager
    def opened(self, folder: Path | None) -> Iterator[None]:
        self._folder = folder
        self._is_in_folder = (
            self._runtime.settings.processes is not None and not self._runtime.settings.etcd
        )
        if folder is not None:
            check_folder(folder, is_left_behind=not self._is_in_folder)
        with closing(self):
            yield

    def join(self, peers: Peers) -> None:
        """Between opened() and start(). Raises StartupError."""
        self._peers, self._node = peers, peers.node
        try:
            self._node.run(partial(read_head, self._node))
        except StoreError as error:
            raise StartupError(f"Cannot join the cluster: {error}.") from None

    def start(self, registry: Registry) -> None:
        super().start(registry)
        me = self._node.lease.me
        context = RunnerContext(
            {me.name: me.started_at},
            lambda: self._node.lease.is_valid and not self._runtime.is_stopping,
            registry.find,
            self._rows,
            max_wait=me.lease_seconds,
            is_cluster=True,
            on_job_end=self._job_done.wake,
        )
        self._runner = JobRunner(self._catalogue, self._pool, context)
        self._node.run(self._start)
        self._start_job_done()

    def device_arrived(self, id: str) -> None:
        self._runner.device_arrived(id)

    def device_forgotten(self, device: Device) -> None:
        self._runner.device_forgotten(device.id)

    def drain(self) -> None:
        self._job_done.close()
        self._runner.close()

    @property
    def has_unstored_outcomes(self) -> bool:
        return self._runner.awaits_confirmation or self._job_done.is_busy

    def close(self) -> None:
        self._job_done.close()
        if self._leader is not None:
            self._leader.close()

    async def _start(self) -> None:
        has_jobs = bool(self._catalogue.templates)
        Follower(self._peers, self._runner)
        self._leader = JobLeader(
            self._peers,
            self._open_store,
            self._catalogue.dispatch,
            has_jobs=has_jobs,
            has_job_done=self._catalogue.has_job_done,
        )

    def _open_store(self, term: int, is_wanted: bool) -> Store | None:
        if self._folder is not None and self._is_in_folder:
            if is_wanted or (self._folder / DATABASE_FILE).exists():
                return Store(self._folder, is_leading=lambda: self._node.term == term)
        elif (journal := Journal(self._node, term)).exists or is_wanted:
            return EtcdJobStore(journal, may_spill=self._folder is not None)
        return None

    @property
    def _max_wait(self) -> float:
        return 2 * self._runtime.settings.lease + TAKEOVER_SECONDS

    def request(self, request: Request) -> Any:
        is_brief = isinstance(request, messages.Discard | messages.Totals | messages.Borrow)
        max_wait = BRIEF_SECONDS if is_brief else self._max_wait
        deadline = time.monotonic() + max_wait
        may_have_run, why = False, STOPPING
        while (left := deadline - time.monotonic()) > 0:
            try:
                return self._node.run(partial(self._call_leader, request, left))
            except CallError as error:
                status = error.status if isinstance(error, RequestError) else None
                if status not in (None, NOT_LEADER, IN_DOUBT):
                    raise ERRORS.get(status or 0, Unavailable)(str(error)) from None
                may_have_run |= isinstance(error, NoAnswer) or status == IN_DOUBT
                why = f"The cluster's jobs are out of reach: {str(error).rstrip('.')}."
            except StoreError:  # This node has left, perhaps during the call.
                may_have_run, why = True, STOPPING
                break
            if self._node.lease.me.state == "draining" and not self._may_get_a_leader():
                break
            time.sleep(RETRY_SECONDS)
        if may_have_run and isinstance(request, messages.Launch | messages.Steer):
            why += " The change may have been made: see `bucketwheel job list`."
        raise Unavailable(why)

    async def _call_leader(self, request: Request, seconds: float) -> Any:
        if (leader := self._node.leader) is None:
            raise NotDelivered("there is no leader")
        return await self._peers.call(leader, ASK, JobRequest(request), seconds)

    def _may_get_a_leader(self) -> bool:
        return any(member.state != "draining" for member in self._node.members.values())

    def site(self) -> int:
        return self._node.lease.id

    def lives(self) -> Lives:
        return {member.name: member.started_at for member in self._node.members.values()}

    def list_devices(self, apps: set[str] | None, match: str | None) -> Groups:
        """Raises Unavailable rather than leave out the devices of a node that is silent."""
        deadline = time.monotonic() + self._max_wait
        while True:
            try:
                known, failures = self._node.run(partial(list_all, self._peers, DeviceQuery(match)))
            except StoreError:
                raise Unavailable(STOPPING) from None
            if not failures:
                return known.groups(apps)
            if time.monotonic() > deadline:
                raise Unavailable(f"Cannot list the devices to choose from: {causes(failures)}.")
            time.sleep(RETRY_SECONDS)

    def unknown_among(self, ids: Sequence[str]) -> list[str]:
        """That is only advice, so a node that is silent counts as knowing none."""
        unheld = [id for id in ids if self._node.holder_of(id) is None]
        known = ClusterDevices({})
        try:
            self._node.run(lambda: known.add_named(self._peers, unheld, self._peers.everyone()))
        except StoreError:
            raise Unavailable(STOPPING) from None
        return [id for id in unheld if id not in known.records]
