"""Keep N workers serving: start them, restart one that dies, replace them all, and stop them.

It runs one event loop on the main thread, takes the process's signals, and never imports the app.
"""

import asyncio
import itertools
import select
import signal
import socket
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from bucketwheel.clients.descriptors import raise_descriptor_limit
from bucketwheel.server import storage
from bucketwheel.server.admin.listeners import AdminListener, open_admin_listeners, open_health_port
from bucketwheel.server.cluster.records import role_in_etcd
from bucketwheel.server.errors import StartupError
from bucketwheel.server.forks import STOP_SIGNALS
from bucketwheel.server.jobs.store import Store
from bucketwheel.server.log_queue import FLUSH_SECONDS
from bucketwheel.server.logs import log
from bucketwheel.server.net.listeners import Endpoint, Port, listen
from bucketwheel.server.process import lifecycle
from bucketwheel.server.process.log_formats import STOPPING, say
from bucketwheel.server.readings.sqlite_store import DATABASE_FILE, SqliteStore
from bucketwheel.server.server import HURRIED_CLOSE_SECONDS
from bucketwheel.server.settings import DECLARATIONS, Settings, own_name
from bucketwheel.server.supervisor.accept_balancer import AcceptBalancer, Phase, new_balancer_file
from bucketwheel.server.supervisor.child import Child
from bucketwheel.server.supervisor.messages import HEARTBEATS, Order, Ready, WorkerConfig
from bucketwheel.server.supervisor.store import LastingMemory, revoke_in_etcd, wait_for_name


@dataclass(frozen=True)
class SharedResources:
    """What a supervisor opens once, and all its workers share."""

    folder_lock: int
    admin_listeners: list[AdminListener]
    ports: list[Port]
    balancer: AcceptBalancer
    balancer_file: int
    health_sockets: list[socket.socket]

    @property
    def _own_sockets(self) -> list[socket.socket]:
        """Not systemd's, which keep their queues for the next server."""
        return [each for port in self.ports if not port.is_inherited for each in port.sockets]

    def sockets_for(self, place: int, places: int) -> tuple[list[socket.socket], list[int]]:
        """A worker's sockets, and the UDP ports that it must leave unread.

        One sender's datagrams must reach one worker. So each place has a UDP socket of its own,
        which outlives its workers, and the first place reads any that systemd has given.
        """
        sockets, unread = [], []
        for port in self.ports:
            is_udp = port.sockets[0].type == socket.SOCK_DGRAM
            is_split = is_udp and not port.is_inherited
            sockets += port.sockets[place::places] if is_split else port.sockets
            if is_udp and port.is_inherited and place:
                unread.append(port.address[1])
        return sockets, unread

    def would_drop_connections(self) -> bool:
        """Whether any wait in a queue that ends with the port."""
        return bool(select.select(self._own_sockets, [], [], 0)[0])

    def close_port(self, *, serve_queue: bool) -> None:
        """Each worker then empties the queue and closes its copy. The last ends the port."""
        if self._own_sockets and serve_queue:
            self.balancer.enter(Phase.CLOSING)
        for port in self.ports:
            for each in port.sockets:
                each.close()


@contextmanager
def open_shared_resources(
    settings: Settings, sockets: Sequence[socket.socket]
) -> Iterator[SharedResources]:
    """Raises StartupError."""
    assert settings.data_dir is not None and settings.processes is not None
    with ExitStack() as opened:
        lock = opened.enter_context(storage.claim(settings.data_dir))
        raise_descriptor_limit()
        address = settings.admin_host, settings.admin_port
        admin_listeners = opened.enter_context(open_admin_listeners(settings.data_dir, *address))
        for admin_listener in admin_listeners:
            admin_listener.listener.listen()  # So that a request waits while the workers start.
        health_sockets = opened.enter_context(open_health_port(settings))
        endpoints = [
            Endpoint(each.host or settings.host, each.port, each.transport)
            for each in settings.listen or ()
        ]
        ports = opened.enter_context(
            listen(settings, sockets, endpoints or None, udp_copies=settings.processes)
        )
        # Spare slots: for a replacement, and for a worker that only empties the queue at the stop.
        balancer = opened.enter_context(new_balancer_file(settings.processes + 2)).fileno()
        yield SharedResources(
            lock, admin_listeners, ports, AcceptBalancer(balancer), balancer, health_sockets
        )


def make_databases(settings: Settings) -> None:
    """So that a built-in app's file that cannot be used stops the start. Raises StartupError."""
    assert settings.data_dir is not None
    if settings.store is None:
        readings = SqliteStore(settings.data_dir / DATABASE_FILE)
        readings.open()
        readings.close()
    if not settings.etcd:
        Store(settings.data_dir).close()


# Before each restart in a row. A worker that lasts for STEADY_SECONDS ends the row.
RESTART_DELAYS = (0, 0.25, 0.5, 1, 2, 4, 8, 15)
STEADY_SECONDS = 10.0
# For a later worker's lifespan to open, beyond twice what the first start took, or to close.
LIFESPAN_SECONDS = 60.0
FAILED_START_SECONDS = 5.0  # For the other workers to close what they had opened.
ABANDON_SECONDS = HURRIED_CLOSE_SECONDS + FLUSH_SECONDS  # For a worker to exit by itself.


def hold_signals() -> None:
    """While the port is open and no Supervisor runs, a signal must wait rather than kill."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


class Supervisor:
    """Make it on the loop. Only the loop's thread uses it."""

    def __init__(self, app: str | None, settings: Settings, resources: SharedResources) -> None:
        self._app = app
        if settings.listen:  # A worker finds a listener's sockets by their port, which is not 0.
            bound = zip(settings.listen, resources.ports, strict=True)
            specs = [replace(spec, port=port.address[1]) for spec, port in bound]
            settings = settings.updated({"listen": specs})
        assert settings.processes is not None and settings.data_dir is not None
        self._settings = settings
        self._resources = resources
        self._places = range(settings.processes)
        self._memory = None if settings.etcd else LastingMemory(settings.data_dir)
        self._numbers = itertools.count(1)
        self._living: set[Child] = set()
        self._holders: dict[int, Child] = {}  # By place. One that is dead awaits its restart.
        self._restarts = dict.fromkeys(self._places, 0)
        self._start_seconds = 0.0
        self._has_started = False
        self._failure: StartupError | None = None  # What the command ends with.
        self._is_clean = True
        self._stopping = asyncio.Event()
        self._reload_wanted = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        self._stoppable_tasks: set[asyncio.Task[None]] = set()  # Cancelled by a stop.

    async def run(self, on_ready: Callable[[Ready], None]) -> bool:
        """Serve until a signal. False if anything was abandoned. Raises StartupError."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._on_stop_signal)
        loop.add_signal_handler(signal.SIGTERM, self._on_stop_signal)
        loop.add_signal_handler(signal.SIGHUP, self._reload_wanted.set)
        loop.add_signal_handler(signal.SIGCHLD, self._poll)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        ticking = asyncio.create_task(self._tick())
        try:
            async with self._tasks:  # It ends when the last worker has gone.
                self._run_until_stop(self._start(on_ready))
                await self._stopping.wait()
        finally:
            ticking.cancel()
            hold_signals()
        if self._failure is not None:
            raise self._failure
        return self._is_clean

    # Starting

    async def _start(self, on_ready: Callable[[Ready], None]) -> None:
        began = time.monotonic()
        try:
            ready = await self._start_all()
        except StartupError as error:
            self._failure = error
            self._stop()
            for child in self._living:
                child.allow(FAILED_START_SECONDS, "stop")
            return
        self._start_seconds = time.monotonic() - began
        self._has_started = True
        self._resources.balancer.enter(Phase.OPEN)
        lifecycle.notify("READY=1")
        on_ready(ready)
        for child in self._holders.values():
            if child.gone.is_set():
                self._run_until_stop(self._restart(child))
        await self._reload_when_asked()

    async def _start_all(self) -> Ready:
        if self._memory is None:
            await wait_for_name(role_in_etcd(self._settings).connect, own_name(self._settings))
        self._holders = {place: self._spawn(place) for place in self._places}
        starts = [self._until_ready(child) for child in self._holders.values()]
        return (await asyncio.gather(*starts))[0]

    async def _until_ready(self, child: Child) -> Ready:
        await child.settled.wait()
        if child.ready is None:
            raise StartupError(
                child.failure or f"Worker {child.name} {child.ending} as it started."
            )
        return child.ready

    def _spawn(self, place: int) -> Child:
        """Raises StartupError."""
        ours = None
        try:
            ours, theirs = (None, None) if self._memory is None else socket.socketpair()
            with theirs or nullcontext():
                child = Child(self._config(place, theirs), self._on_worker_signal)
        except OSError as error:
            if ours is not None:
                ours.close()
            raise StartupError(f"Cannot start a worker: {error}.") from None
        if self._has_started:
            child.allow(LIFESPAN_SECONDS + 2 * self._start_seconds, "start")
        self._living.add(child)
        self._tasks.create_task(self._follow(child, ours))
        return child

    def _config(self, place: int, store: socket.socket | None) -> WorkerConfig:
        resources, server = self._resources, own_name(self._settings)
        taken = {child.slot for child in self._living}
        sockets, unread_ports = resources.sockets_for(place, len(self._places))
        return WorkerConfig(
            name=f"{server}/{next(self._numbers)}",
            server=server,
            app=self._app,
            settings={name: getattr(self._settings, name) for name in DECLARATIONS},
            is_first=not self._has_started,
            place=place,
            slot=next(slot for slot in itertools.count() if slot not in taken),
            balancer=resources.balancer_file,
            store=None if store is None else store.fileno(),
            folder_lock=resources.folder_lock,
            listeners=[each.fileno() for each in sockets],
            health_sockets=[each.fileno() for each in resources.health_sockets],
            unread_ports=unread_ports,
            admin_listeners=[
                (admin_listener.listener.fileno(), admin_listener.tokens, admin_listener.url)
                for admin_listener in resources.admin_listeners
            ],
        )

    # Watching

    async def _follow(self, child: Child, store: socket.socket | None) -> None:
        serving = self._memory and store and self._memory.serving(store)
        async with serving or nullcontext():
            await child.follow()
        self._resources.balancer.clear(child.slot)
        self._living.remove(child)
        child.settled.set()
        child.gone.set()
        if self._stopping.is_set():
            self._is_clean &= child.status == 0
            if child.failure is not None and self._failure is None:
                self._failure = StartupError(child.failure)
        elif self._has_started and self._holders[child.place] is child:
            self._run_until_stop(self._restart(child))
        if self._memory is None and child.lease and child.status != 0:
            await revoke_in_etcd(role_in_etcd(self._settings).connect, child.lease, child.name)

    def _poll(self) -> None:
        for child in self._living:
            child.poll()

    async def _tick(self) -> None:
        period = self._settings.lease / HEARTBEATS
        while True:
            await asyncio.sleep(period)
            for child in self._living:
                child.tick(period)

    async def _restart(self, dead: Child) -> None:
        place = dead.place
        if time.monotonic() - dead.ready_at > STEADY_SECONDS:
            self._restarts[place] = 0
        event = f"did not start: {dead.failure}" if dead.failure else f"{dead.ending}."
        while True:
            delay = RESTART_DELAYS[min(self._restarts[place], len(RESTART_DELAYS) - 1)]
            self._restarts[place] += 1
            when = f"in {delay:g} s" if delay else "now"
            log.error("worker %s (pid %d) %s Starting another %s", dead.name, dead.pid, event, when)
            await asyncio.sleep(delay)
            try:
                if self._holders[place] is dead:  # Or a reload has filled the place meanwhile.
                    self._holders[place] = self._spawn(place)
                return
            except StartupError as error:
                event = f"is not replaced yet. {error}"

    # Replacing

    async def _reload_when_asked(self) -> None:
        while True:
            await self._reload_wanted.wait()
            self._reload_wanted.clear()
            lifecycle.notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
            await self._reload()
            lifecycle.notify("READY=1")

    async def _reload(self) -> None:
        log.info("replacing the workers, one by one")
        for place in self._places:
            try:
                new = self._spawn(place)
                await self._until_ready(new)
                if new.gone.is_set():
                    raise StartupError(f"Worker {new.name} {new.ending} as it started.")
            except StartupError as error:
                log.error(
                    "the new code did not start, so %d of %d workers keep the old: %s",
                    len(self._places) - place,
                    len(self._places),
                    error,
                )
                return
            old, self._holders[place] = self._holders[place], new
            self._retire(old)
            await old.gone.wait()
            log.info("worker %s (pid %d) has replaced %s", new.name, new.pid, old.name)
        log.info("replaced every worker")

    def _retire(self, child: Child) -> None:
        if not child.is_leaving:
            child.order(Order.RETIRE)
            # The drain, the lifespan and the app's threads each get the drain time-out.
            child.allow(3 * self._settings.drain_timeout + LIFESPAN_SECONDS, "stop")

    # Stopping

    def _on_stop_signal(self) -> None:
        if not self._stopping.is_set():
            lifecycle.notify("STOPPING=1")
            say(STOPPING, self._settings)
            self._stop()
            return
        for child in self._living:
            self._abandon(child)

    def _on_worker_signal(self, child: Child) -> None:
        """A SIGTERM for the whole group is reported here too, and must not count twice."""
        child.terminations += 1
        if child.terminations > (2 if self._stopping.is_set() else 1):
            self._abandon(child)
        else:
            self._retire(child)

    def _abandon(self, child: Child) -> None:
        child.order(Order.ABANDON)
        asyncio.get_running_loop().call_later(
            ABANDON_SECONDS, child.kill, "it did not stop on the second signal"
        )

    def _stop(self) -> None:
        self._stopping.set()
        for work in self._stoppable_tasks:
            work.cancel()
        if self._has_started and all(child.is_leaving for child in self._living):
            self._start_one_for_the_queue()
        self._resources.close_port(serve_queue=self._failure is None)
        for child in self._living:
            child.order(Order.STOP)

    def _start_one_for_the_queue(self) -> None:
        """No worker is left to empty it, and its senders may think their frames delivered."""
        if self._resources.would_drop_connections():
            log.warning("starting one more worker, for the connections in the OS queue")
            try:
                self._spawn(self._places[0])
            except StartupError as error:
                self._failure = error

    def _run_until_stop(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._tasks.create_task(work)
        self._stoppable_tasks.add(task)
        task.add_done_callback(self._stoppable_tasks.discard)
