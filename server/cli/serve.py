"""bucketwheel serve: run a server until a signal stops it."""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

from cyclopts import Parameter

from bucketwheel.server import forks
from bucketwheel.server.cli.banner import Listening, welcome
from bucketwheel.server.cli.sources import (
    DEFAULT_DATA_DIR,
    NODES_DIR,
    given_settings,
    setting_flags,
    with_defaults,
)
from bucketwheel.server.cli.terminal import short_errors
from bucketwheel.server.errors import PortTaken
from bucketwheel.server.net.listeners import is_loopback
from bucketwheel.server.process import systemd
from bucketwheel.server.process.exiting import Exit, exit_now
from bucketwheel.server.process.loading import served_app
from bucketwheel.server.process.log_formats import (
    STOPPING,
    log_to_stderr,
    queue_root_handlers,
    queue_stderr,
    say,
)
from bucketwheel.server.server import Server
from bucketwheel.server.settings import DECLARATIONS, Settings

SPARE_PORTS = 100

T = TypeVar("T")


@setting_flags(DECLARATIONS)
def serve(
    app: str | None = None,
    /,
    *,
    config: Annotated[Path | None, Parameter(metavar="FILE.toml")] = None,
    **flags: str,
) -> None:
    """Run your app, or the collector.

    Parameters
    ----------
    app
        `MODULE:APP` or `FILE.py[:APP]`. Without it, the collector runs.
    config
        A TOML file of settings.
    """
    with short_errors():
        sockets = systemd.inherited_sockets()
        given = given_settings(flags, config)
        settings = with_defaults(given)
        if settings.data_dir is not None and settings.data_dir.parent == NODES_DIR:
            with suppress(OSError):  # The node's own folder will give the cause.
                DEFAULT_DATA_DIR.mkdir(mode=0o700)
        may_move = bool(settings.etcd) and "port" not in given and is_loopback(settings.host)
        start = _Start(app, settings, sockets, may_move and not sockets)
        queue_stderr(settings)
        ending = Exit()
        try:
            if settings.processes is None:
                ending.after(_start_alone(start))
            elif _supervise(start):
                ending.succeed()
            else:
                exit_now(1)
        except BaseException:
            ending.fail()
            raise


@dataclass(frozen=True)
class _Start:
    app: str | None
    settings: Settings
    sockets: list[socket.socket]
    takes_any_port: bool

    def on_free_port(self, bind: Callable[[Settings], T]) -> T:
        """Each port is tried for real, since nodes that start together would all find one free."""
        port = self.settings.port
        for spare in range(port, port + SPARE_PORTS) if self.takes_any_port else ():
            with suppress(PortTaken):
                return bind(self.settings.updated({"port": spare}))
        return bind(self.settings)

    def welcome(self, listening: Listening) -> None:
        say(welcome(self.app, self.settings, listening, self.takes_any_port), self.settings)


def _start_alone(start: _Start) -> Server:
    forks.guard(start.sockets)  # For good, since our signal handlers outlast the server.
    app = served_app(start.app, start.settings)
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Not under nohup, or if the app has it.
        signals.append(signal.SIGHUP)

    def started(settings: Settings) -> Server:
        server = Server(app, settings, sockets=start.sockets)
        log_to_stderr(settings)
        _start_with_signals(server, signals)
        return server

    server = start.on_free_port(started)
    queue_root_handlers()  # Those that the lifespan has added.
    systemd.notify("READY=1")
    start.welcome(
        Listening(server.host, server.port, server.admin_url, server.paradigm_name, server.threads)
    )
    return server


def _supervise(start: _Start) -> bool:
    # Only now, so that a single process starts no slower.
    from bucketwheel.server.supervisor.resources import make_databases, open_premises
    from bucketwheel.server.supervisor.supervisor import Supervisor, hold_signals

    log_to_stderr(start.settings)
    hold_signals()
    with ExitStack() as opened:
        premises = start.on_free_port(
            lambda settings: opened.enter_context(open_premises(settings, start.sockets))
        )
        if start.app is None:
            make_databases(start.settings)
        host, port = premises.listeners[0].getsockname()[:2]
        admin_url = premises.doors[-1].url

        async def run() -> bool:
            return await Supervisor(start.app, start.settings, premises).run(
                lambda ready: start.welcome(
                    Listening(host, port, admin_url, ready.paradigm_name, ready.threads)
                )
            )

        return asyncio.run(run())


def _start_with_signals(server: Server, signals: list[signal.Signals]) -> None:
    """The handlers go in first, since a peer can connect before start() returns."""
    started = stopping = False

    def stop(number: int, _: object) -> None:
        nonlocal stopping
        again, stopping = stopping, True
        if again and number == signal.SIGHUP:
            return  # A terminal that closes sends it twice: from the shell and from the kernel.
        if again or not server.is_stopping:  # A server that has failed is draining already.
            server.request_stop()
        if not again:
            systemd.notify("STOPPING=1")
            say(STOPPING, server.settings)
        elif not started:
            say(
                "Abandoned the start: the app's lifespan had not reached its yield.",
                server.settings,
            )
            exit_now(1)

    for number in signals:
        signal.signal(number, stop)
    server.start()
    started = True
