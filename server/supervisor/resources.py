"""What a supervisor opens once, and all its workers share: the folder and the listeners."""

import select
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from bucketwheel.clients.descriptors import raise_descriptor_limit
from bucketwheel.server import data_dir
from bucketwheel.server.admin.listeners import AdminListener, open_admin_listeners
from bucketwheel.server.collector.database import DATABASE_FILE, open_for_writing
from bucketwheel.server.jobs.store import Store
from bucketwheel.server.net.listeners import listen
from bucketwheel.server.settings import Settings
from bucketwheel.server.supervisor.accept_balancer import AcceptBalancer, Phase, new_balancer_file


@dataclass(frozen=True)
class SharedResources:
    folder_lock: int
    admin_listeners: list[AdminListener]
    listeners: list[socket.socket]
    is_port_ours: bool  # Or else systemd's, which keeps its queue for the next server.
    balancer: AcceptBalancer
    balancer_file: int

    def would_drop_connections(self) -> bool:
        """Whether any wait in a queue that ends with the port."""
        return self.is_port_ours and bool(select.select(self.listeners, [], [], 0)[0])

    def close_port(self, *, serve_queue: bool) -> None:
        """Each worker then empties the queue and closes its copy. The last ends the port."""
        if self.is_port_ours and serve_queue:
            self.balancer.enter(Phase.CLOSING)
        for listener in self.listeners:
            listener.close()


@contextmanager
def open_shared_resources(
    settings: Settings, sockets: Sequence[socket.socket]
) -> Iterator[SharedResources]:
    """Raises StartupError."""
    assert settings.data_dir is not None and settings.processes is not None
    with ExitStack() as opened:
        lock = opened.enter_context(data_dir.claim(settings.data_dir))
        raise_descriptor_limit()
        address = settings.admin_host, settings.admin_port
        admin_listeners = opened.enter_context(open_admin_listeners(settings.data_dir, *address))
        for admin_listener in admin_listeners:
            admin_listener.listener.listen()  # So that a request waits while the workers start.
        listeners = opened.enter_context(listen(settings, sockets))
        # Spare slots: for a replacement, and for a worker that only empties the queue at the stop.
        balancer = opened.enter_context(new_balancer_file(settings.processes + 2)).fileno()
        yield SharedResources(
            lock, admin_listeners, listeners, not sockets, AcceptBalancer(balancer), balancer
        )


def make_databases(settings: Settings) -> None:
    """The collector's, so that a file that cannot be used stops the start. Raises StartupError."""
    assert settings.data_dir is not None
    open_for_writing(settings.data_dir / DATABASE_FILE).close()
    if not settings.etcd:
        Store(settings.data_dir).close()
