"""A worker's process: load the app afresh, serve it on what was inherited, and obey the supervisor.

It acts on no signal by itself. A terminal and systemd signal every process of the group, and that
must count once.
"""

import io
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NoReturn

import msgspec

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server import forks
from bucketwheel.server.acceptor import AcceptPolicy
from bucketwheel.server.admin.backend import AdminBackend
from bucketwheel.server.admin.listeners import AdminListener
from bucketwheel.server.cluster.records import Role, role_in_etcd
from bucketwheel.server.cluster_wiring import ClusterWiring
from bucketwheel.server.errors import StartupError
from bucketwheel.server.forks import end_with_parent
from bucketwheel.server.logs import log, printable_traceback
from bucketwheel.server.ownership import Ownership
from bucketwheel.server.process.lifecycle import Exit, exit_now
from bucketwheel.server.process.loading import served_app
from bucketwheel.server.process.log_formats import log_to_stderr, queue_root_handlers, queue_stderr
from bucketwheel.server.runtime import Runtime
from bucketwheel.server.server import Server
from bucketwheel.server.settings import Settings
from bucketwheel.server.supervisor import store
from bucketwheel.server.supervisor.accept_balancer import AcceptBalancer, WorkerSlot
from bucketwheel.server.supervisor.admin import WorkerBackend
from bucketwheel.server.supervisor.login_order import (
    BalancedAccepting,
    OrderedOwnership,
    PendingLogins,
)
from bucketwheel.server.supervisor.messages import (
    HEARTBEATS,
    VERSION,
    Failed,
    Heartbeat,
    Order,
    Ready,
    Report,
    Terminated,
    WorkerConfig,
)
from bucketwheel.server.supervisor.shared_settings import SharedSettings
from bucketwheel.server.supervisor.trace import WorkerTraces

FIRST_BYTES_SECONDS = 0.5  # For a connection that was accepted just before a worker retires.


class WorkerWiring(ClusterWiring):
    """A node that shares its port and its admin listeners with its siblings."""

    is_supervised = True
    _shared_settings: SharedSettings  # Set by join_cluster().

    def __init__(
        self,
        runtime: Runtime,
        role: Role,
        admin_listeners: Sequence[AdminListener],
        slot: WorkerSlot | None,
        unread_ports: Sequence[int] = (),
        health_sockets: Sequence[socket.socket] = (),
    ) -> None:
        """The supervisor has locked the folder and opened `admin_listeners`.

        With no slot in the accept balancer, the worker accepts every connection that it can.
        """
        super().__init__(runtime, role)
        self._admin_listeners = admin_listeners
        self._slot = slot
        self._unread_ports = unread_ports
        self._health_sockets = health_sockets
        has_logins = any(app.hooks.login for app in runtime.apps)
        self._pending_logins = PendingLogins(slot) if slot and has_logins else None

    def open_folder(self, resources: ExitStack) -> Sequence[AdminListener]:
        return self._admin_listeners

    def open_health_port(self, resources: ExitStack) -> Sequence[socket.socket]:
        return self._health_sockets

    def prepare_start(self) -> None:
        self._shared_settings.adopt_at_start()

    def ownership(self) -> Ownership:
        if self._pending_logins is None:
            return super().ownership()
        return OrderedOwnership(self.peers, self._runtime, self._pending_logins)

    def accept_policy(self) -> AcceptPolicy:
        if self._slot is None:
            return super().accept_policy()
        return BalancedAccepting(self._slot, self._pending_logins, self._unread_ports)

    @property
    def has_commands_to_finish(self) -> bool:
        """An operator who waits on `send` has no reason to expect that a worker is replaced."""
        return bool(self._slot and self._slot.is_retired and self._handlers.open_commands)

    def _register_handlers(self) -> None:
        super()._register_handlers()
        # Each run of a supervisor makes a new admin socket, so its inode tells one from the next.
        sockets = [
            os.fstat(admin_listener.listener.fileno()).st_ino
            for admin_listener in self._admin_listeners[:1]
        ]
        supervisor = f"{self.peers.me.machine} {os.getppid()} {sockets}"
        self._shared_settings = SharedSettings(self._runtime, self.peers, supervisor)
        self._traces = WorkerTraces(self._runtime, self.peers)

    def _admin_backend(self) -> AdminBackend:
        return WorkerBackend(
            self._runtime, self.peers, self._handlers, self._shared_settings, self._traces
        )


class Worker:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._orders = control.makefile("rb")
        self._config: WorkerConfig = pickle.load(self._orders)
        self._settings = Settings().updated(self._config.settings)
        assert self._settings.processes is not None
        balancer = AcceptBalancer(_private(self._config.balancer))
        self._slot = WorkerSlot(
            balancer, self._config.slot, self._config.place, self._settings.processes
        )
        # Held until this process ends.
        self._folder_lock = forks.withhold(
            io.FileIO(_private(self._config.folder_lock), "w", False)
        )
        self._has_started = False
        self._lock = threading.Lock()  # Guards the next two.
        self._server: Server | None = None
        self._must_stop = False

    def run(self) -> None:
        queue_stderr(self._settings, self._config.name)
        ending = Exit()
        self._take_signals()
        NamedThread("orders", self._follow_orders).start()
        try:
            server = self._start()
        except BaseException as error:
            self._fail(error)
        self._has_started = True
        self._report(self._heartbeat(server))
        self._report(Ready(server.paradigm_name, server.threads, server.most_threads))
        NamedThread("heartbeat", self._send_heartbeats, server).start()
        ending.after(server)

    def _take_signals(self) -> None:
        """They have been blocked since before the exec. An app's children would inherit SIG_IGN."""
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.signal(signal.SIGHUP, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self._report(Terminated()))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _start(self) -> Server:
        config, settings = self._config, self._settings
        listeners = [_listener(each) for each in config.listeners]
        admin_listeners = [
            AdminListener(_listener(fd), tokens, url) for fd, tokens, url in config.admin_listeners
        ]
        health_sockets = [_listener(each) for each in config.health_sockets]
        # Now, since importing the app may fork.
        forks.guard([*listeners, *health_sockets, *(each.listener for each in admin_listeners)])
        if config.store is None:
            connect = role_in_etcd(settings).connect
        else:
            connect = partial(store.connect, _socket(config.store))
        role = Role(config.name, connect, config.server, config.slot)
        server = Server(
            served_app(config.app, settings),
            settings,
            sockets=listeners,
            wiring=lambda runtime: WorkerWiring(
                runtime, role, admin_listeners, self._slot, config.unread_ports, health_sockets
            ),
        )
        log_to_stderr(settings, config.name)
        with self._lock:
            self._server = server
            if self._must_stop:
                server.request_stop()
        server.start()
        queue_root_handlers()  # Those that the lifespan has added.
        for each in listeners:
            each.close()  # The server has copies, and the port must close when they do.
        return server

    def _fail(self, error: BaseException) -> NoReturn:
        if isinstance(error, StartupError):
            cause = str(error)
        elif self._config.is_first:
            cause = f"The app did not start.\n{printable_traceback(error)}"
        else:
            cause = repr(error)
            log_to_stderr(self._settings, self._config.name)
            log.error("the app did not start", exc_info=error)
        self._report(Failed(cause.encode(errors="backslashreplace").decode()))
        exit_now(1)

    def _follow_orders(self) -> None:
        with suppress(OSError):
            while order := self._orders.read(1):
                self._carry_out(Order(order))
        os._exit(1)  # The supervisor has gone, so no handler may run while the log is flushed.

    def _carry_out(self, order: Order) -> None:
        if order is Order.RETIRE:
            self._slot.retire()
            time.sleep(FIRST_BYTES_SECONDS)
        if order is Order.ABANDON and not self._has_started:
            log.error("abandoned the start: the app's lifespan had not reached its yield")
            exit_now(1)
        with self._lock:
            # One that is still loading the app goes on, since connections may be queued for it.
            self._must_stop = True
            if self._server is not None and not self._server.is_stopping:
                self._server.request_stop()
            if self._server is not None and order is Order.ABANDON:
                self._server.request_stop()

    def _send_heartbeats(self, server: Server) -> None:
        while True:
            time.sleep(self._settings.lease / HEARTBEATS)
            self._report(self._heartbeat(server))

    def _heartbeat(self, server: Server) -> Heartbeat:
        assert server.wiring.node is not None
        return Heartbeat(server.wiring.node.lease.id)

    def _report(self, report: Report) -> None:
        """Safe in a signal handler: all but Failed, which is the last, take one write."""
        with suppress(OSError):
            self._control.sendall(msgspec.json.encode(report) + b"\n")


def _private(fd: int) -> int:
    """Programs that a handler starts will not get it."""
    os.set_inheritable(fd, False)
    return fd


def _socket(fd: int) -> socket.socket:
    return forks.withhold(socket.socket(fileno=_private(fd)))


def _listener(fd: int) -> socket.socket:
    listener = _socket(fd)
    listener.setblocking(False)  # Or else dup() would make it block, in every worker at once.
    return listener


def main() -> None:
    version, *arguments = map(int, sys.argv[1:])
    if version != VERSION:
        sys.exit("bucketwheel: This version needs a supervisor of its own. Restart the server.")
    supervisor, control = arguments
    end_with_parent(supervisor, signal.SIGKILL)  # A handler may never let go of the GIL.
    Worker(_socket(control)).run()


if __name__ == "__main__":
    main()
