"""bucketwheel serve: run a server until a signal stops it."""

import asyncio
import os
import shlex
import shutil
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

from cyclopts import Parameter

from bucketwheel.clients.admin_files import TOKEN_FILE
from bucketwheel.clients.flag_types import Switch
from bucketwheel.server import forks
from bucketwheel.server.admin.listeners import url_of
from bucketwheel.server.cli.sources import (
    DEFAULT_DATA_DIR,
    NODES_DIR,
    config_file,
    folder_flag,
    given_settings,
    setting_flags,
    short_errors,
    with_defaults,
)
from bucketwheel.server.errors import PortTaken, SettingError
from bucketwheel.server.forks import on_stop_signals
from bucketwheel.server.net.listeners import Endpoint, format_address, is_loopback
from bucketwheel.server.process import lifecycle
from bucketwheel.server.process.lifecycle import Exit, exit_now
from bucketwheel.server.process.loading import is_built_in, served_app
from bucketwheel.server.process.log_formats import (
    STOPPING,
    log_to_stderr,
    queue_root_handlers,
    queue_stderr,
    say,
)
from bucketwheel.server.readings.sqlite_store import DATABASE_FILE
from bucketwheel.server.server import Server
from bucketwheel.server.settings import DECLARATIONS, Settings, own_name

SPARE_PORTS = 100

T = TypeVar("T")


class Listening(NamedTuple):
    """What is known only once it has started."""

    addresses: list[tuple[str, int]]  # Of each listener.
    admin_url: str | None
    paradigm_name: str
    threads: int
    most_threads: int
    health_url: str | None = None


@setting_flags(DECLARATIONS)
def serve(
    app: str | None = None,
    /,
    *,
    config: Annotated[Path | None, Parameter(metavar="FILE.toml")] = None,
    reload: Switch = False,
    **flags: str,
) -> None:
    """Run your app, the built-in protocols, or the collector.

    Parameters
    ----------
    app
        `MODULE:APP` or `FILE.py[:APP]`; by default the config file's `app`, or the collector.
    config
        A TOML file of settings. Each flag below is also a key there (`data_dir`) and a variable
        (`BUCKETWHEEL_DATA_DIR`). A flag outranks a variable, which outranks the file.
    reload
        For development: drain and start again whenever a Python file or the config file changes.
    """
    with short_errors():
        sockets = lifecycle.inherited_sockets()
        given = given_settings(flags, config)
        settings = with_defaults(given)
        if reload:
            from bucketwheel.server.cli.reloading import Reloader  # watchfiles is slow to import.

            sys.exit(Reloader(app, config_file(config), settings).run())
        app = given.get("app") if app is None else app
        if flags.keys() >= {"port", "listen"}:
            raise SettingError("With --listen nothing listens on --port. Give --listen APP=PORT.")
        if app is not None and settings.listen:
            raise SettingError(
                f"With --listen nothing listens on --port, so {app} would not be served. "
                f"Give --listen {app}=PORT in its place."
            )
        if settings.data_dir is not None and settings.data_dir.parent == NODES_DIR:
            with suppress(OSError):  # The node's own folder will give the cause.
                DEFAULT_DATA_DIR.mkdir(mode=0o700)
        may_move = (
            bool(settings.etcd)
            and not given.keys() & {"port", "listen"}
            and is_loopback(settings.host)
        )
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

    def banner(self, listening: Listening) -> None:
        say(banner(self.app, self.settings, listening, self.takes_any_port), self.settings)


def _start_alone(start: _Start) -> Server:
    forks.guard(start.sockets)  # For good, since our signal handlers outlast the server.
    app = served_app(start.app, start.settings)

    server: Server | None = None
    has_started = False

    def stop(count: int) -> None:
        assert server is not None
        if count > 1 or not server.is_stopping:  # A server that has failed is draining already.
            server.request_stop()
        if count == 1:
            lifecycle.notify("STOPPING=1")
            say(STOPPING, start.settings)
        elif not has_started:
            say(
                "Abandoned the start: the app's lifespan had not reached its yield.", start.settings
            )
            exit_now(1)

    def started(settings: Settings) -> Server:
        nonlocal server
        is_first_try, server = server is None, Server(app, settings, sockets=start.sockets)
        log_to_stderr(settings)
        if is_first_try:  # Before the start, since a peer can connect before that returns.
            on_stop_signals(stop)
        server.start()
        return server

    server = start.on_free_port(started)
    has_started = True
    queue_root_handlers()  # Those that the lifespan has added.
    lifecycle.notify("READY=1")
    start.banner(
        Listening(
            server.addresses,
            server.admin_url,
            server.paradigm_name,
            server.threads,
            server.most_threads,
            server.health_url,
        )
    )
    return server


def _supervise(start: _Start) -> bool:
    # Only now, so that a single process starts no slower.
    from bucketwheel.server.supervisor.supervisor import (
        Supervisor,
        hold_signals,
        make_databases,
        open_shared_resources,
    )

    log_to_stderr(start.settings)
    hold_signals()
    with ExitStack() as opened:
        resources = start.on_free_port(
            lambda settings: opened.enter_context(open_shared_resources(settings, start.sockets))
        )
        if _stores_readings(start.app, start.settings):
            make_databases(start.settings)
        addresses = [port.address for port in resources.ports]
        admin_url = resources.admin_listeners[-1].url
        health_url = url_of(resources.health_sockets)

        async def run() -> bool:
            return await Supervisor(start.app, start.settings, resources).run(
                lambda ready: start.banner(
                    Listening(
                        addresses,
                        admin_url,
                        ready.paradigm_name,
                        ready.threads,
                        ready.most_threads,
                        health_url,
                    )
                )
            )

        return asyncio.run(run())


def _stores_readings(app: str | None, settings: Settings) -> bool:
    """As far as can be known with no app loaded."""
    return any(is_built_in(x.app) for x in settings.listen) if settings.listen else app is None


LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def banner(app: str | None, settings: Settings, server: Listening, chose_port: bool) -> str:
    data_dir = settings.data_dir
    assert data_dir is not None
    places, served = [format_address(*server.addresses[0])], app or "the collector"
    if settings.listen:
        bound = zip(settings.listen, server.addresses, strict=True)
        places = [f"{Endpoint(*address, x.transport)} for {x.app}" for x, address in bound]
        served = "them" if len(places) > 1 else "it"
    more = ", or more if they help" if server.most_threads > server.threads else ""
    lines = [
        *(f"Bucketwheel is listening on {place}" for place in places),
        f"It runs {served} under {server.paradigm_name}, "
        f"on up to {server.threads:,} threads{_in_processes(settings)}{more}. Ctrl-C stops it.",
    ]
    if settings.processes is not None:
        lines.append(f"To replace the workers with new code: kill -HUP {os.getpid()}")
    if settings.etcd:
        lines.append(f"It has joined the cluster as {own_name(settings)}, with data in {data_dir}")
    if chose_port:
        lines.append(f"It took the first free port from {settings.port}. Give --port to fix one.")
    if server.admin_url is not None:
        lines.append(f"Its admin API is at {server.admin_url}; token in {data_dir / TOKEN_FILE}")
    if server.health_url is not None:
        lines.append(f"Its /livez, /readyz and /metrics are at {server.health_url}, with no token")
    return "\n".join(lines + _first_steps(app, settings, server.addresses))


def _first_steps(
    app: str | None, settings: Settings, addresses: list[tuple[str, int]]
) -> list[str]:
    """What a peer must bring, or else what to try."""
    specs = settings.listen or ()
    is_collector = any(x.app.lower() == "collector" for x in specs) if specs else app is None
    guards = {
        "a PROXY header from its proxies": settings.proxy_from,
        "TLS": settings.tls_cert and not specs,
        "a client certificate" + (" on /tls" if specs else ""): settings.tls_client_ca,
        "HELLO <device-id> <token>": is_collector and settings.device_secret_file,
        f"an id that is in {settings.allow_devices}": settings.allow_devices,
    }
    if required := [name for name, is_set in guards.items() if is_set]:
        return [f"It requires {', '.join(required)}."]  # So nc would not do.
    host, port = LOOPBACK_FOR.get(addresses[0][0], addresses[0][0]), addresses[0][1]
    if not _stores_readings(app, settings):
        return [] if specs else [f"Try, in another terminal: nc {host} {port}"]

    assert settings.data_dir is not None
    folder = "" if settings.data_dir == DEFAULT_DATA_DIR else f" {folder_flag(settings.data_dir)}"
    if settings.store is not None:
        folder = " --store URL"  # It may hold a password.
    address = f"--port {port}" + ("" if host == "127.0.0.1" else f" --host {host}")
    simulate = f"  {_own_command()} simulate {address} --devices 100 --rate 1 --seconds 5"
    readings = f"  {_own_command()} readings{folder}"
    first = specs[0].app.lower() if specs else "collector"
    if specs and (specs[0].transport != "tcp" or not is_built_in(first)):
        tries = [readings]
    elif first == "collector":
        nc = f"  nc {host} {port}    # then type HELLO meter-1, and a reading on each line"
        tries = [nc, readings, simulate]
    else:
        tries = [f"{simulate} --protocol {'teltonika' if first == 'auto' else first}", readings]
    store = settings.store or settings.data_dir / DATABASE_FILE
    return [f"Readings go to {store}. Try, in another terminal:", *tries]


def _in_processes(settings: Settings) -> str:
    if settings.processes is None:
        return ""
    return (
        " in 1 worker" if settings.processes == 1 else f" in each of {settings.processes} workers"
    )


def _own_command() -> str:
    """How to run this installation from a shell whose virtual environment may not be active."""
    script = Path(sys.executable).with_name("bucketwheel")
    if shutil.which("bucketwheel") == str(script):
        return "bucketwheel"
    if not script.exists():
        return f"{shlex.quote(sys.executable)} -m bucketwheel"
    here = Path.cwd()
    return shlex.quote(str(script.relative_to(here) if here in script.parents[1:] else script))
