"""The wiring of a server that is a node of a cluster. A lone server never imports this."""

from contextlib import ExitStack
from typing import Literal

from bucketwheel.server import forks
from bucketwheel.server.admin.backend import AdminBackend
from bucketwheel.server.admin.tap_source import TapSource
from bucketwheel.server.cluster.admin_backend import ClusterBackend, send_anywhere
from bucketwheel.server.cluster.admin_handlers import AdminHandlers
from bucketwheel.server.cluster.announcements import AnnouncementNotes
from bucketwheel.server.cluster.events import ClusterEventSource, EventPublisher
from bucketwheel.server.cluster.jobs.scheduler_client import ClusterSchedulerClient
from bucketwheel.server.cluster.node import Node
from bucketwheel.server.cluster.ownership.manager import ClusterOwnership
from bucketwheel.server.cluster.records import Role, role_in_etcd
from bucketwheel.server.cluster.rpc.peers import Peers
from bucketwheel.server.cluster.rpc.server import introduction, open_node_listener
from bucketwheel.server.cluster.tap_source import ClusterTapSource
from bucketwheel.server.devices.announcer import OtherNodes
from bucketwheel.server.devices.event_log import EventSource
from bucketwheel.server.jobs.pool import Pool
from bucketwheel.server.jobs.scheduler_client import SchedulerClient
from bucketwheel.server.jobs.templates import TemplateCatalogue
from bucketwheel.server.known.service import IsElsewhere
from bucketwheel.server.ownership import Ownership
from bucketwheel.server.runtime import Runtime
from bucketwheel.server.wiring import Wiring


class ClusterWiring(Wiring):
    _scheduler_client: ClusterSchedulerClient  # Set by scheduler_client().
    node: Node  # These four are set by join_cluster().
    peers: Peers
    _handlers: AdminHandlers
    _notes: AnnouncementNotes

    def __init__(self, runtime: Runtime, role: Role | None = None) -> None:
        """Without a role, it joins the etcd that the settings name."""
        super().__init__(runtime)
        self._role = role or role_in_etcd(runtime.settings)

    def scheduler_client(self, catalogue: TemplateCatalogue, pool: Pool) -> SchedulerClient:
        self._scheduler_client = ClusterSchedulerClient(self._runtime, catalogue, pool)
        return self._scheduler_client

    def join_cluster(self, resources: ExitStack) -> None:
        runtime, settings = self._runtime, self._runtime.settings
        node_listener = resources.enter_context(open_node_listener(settings))
        resources.callback(forks.guard([node_listener.listener]))
        me = introduction(self._role, node_listener, runtime.address, settings)
        self.node = Node(
            me, self._role.connect, counts_from_one=bool(settings.etcd), on_crash=runtime.crash
        )
        self.node.has_device_file = bool(settings.etcd) and runtime.known.outlast_the_server
        self.peers = Peers(self.node, node_listener)
        self._register_handlers()
        publisher = EventPublisher(runtime, self.peers)
        self._notes = AnnouncementNotes(runtime, self.peers)
        resources.enter_context(self.node.joined(lambda: runtime.is_stopping))
        self.peers.start()
        self._notes.start()
        resources.callback(publisher.wait_for_last_fetch)
        resources.callback(self._notes.wait_until_sent)
        self._scheduler_client.join(self.peers)

    def is_elsewhere(self) -> IsElsewhere | None:
        def is_held_elsewhere(id: str) -> bool:
            holder = self.node.holder_of(id)
            return holder is not None and not self.node.is_sibling(holder)

        return is_held_elsewhere if self._runtime.settings.etcd else None

    def ownership(self) -> Ownership:
        return ClusterOwnership(self.node, self._runtime)

    def other_nodes(self) -> OtherNodes:
        return self._notes

    def announce(self, state: Literal["running", "draining"]) -> None:
        self.node.announce(state)

    def send(self, id: str, data: bytes) -> None:
        send_anywhere(self.peers, self._handlers, id, data)

    def note_abandoned_work(self) -> None:
        self.node.has_work_running = True

    def _register_handlers(self) -> None:
        """Before the node joins, so that it can answer as soon as the others see it."""
        self._handlers = AdminHandlers(self._runtime, self.peers)
        self._taps = ClusterTapSource(self._runtime, self.peers)

    def _tap_source(self) -> TapSource:
        return self._taps

    def _event_source(self) -> EventSource:
        return ClusterEventSource(self._runtime, self.peers)

    def _admin_backend(self) -> AdminBackend:
        return ClusterBackend(self._runtime, self.peers, self._handlers)
