"""bucketwheel serve: run a server until a signal stops it."""

import io
import os
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from bucketwheel.clients.admin_files import TOKEN_FILE
from bucketwheel.server.cli import systemd
from bucketwheel.server.cli.loading import load_app
from bucketwheel.server.cli.log_formats import log_to_stderr, notice
from bucketwheel.server.cli.sources import DEFAULT_DATA_DIR, load_settings, setting_flags
from bucketwheel.server.cli.terminal import short_errors
from bucketwheel.server.collector import DATABASE_FILE, collector
from bucketwheel.server.server import Server
from bucketwheel.server.settings import DECLARATIONS

LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # What handlers print survives os._exit.
    sys.path.insert(0, os.getcwd())  # For the user's app or paradigm.

    with short_errors():
        sockets = systemd.inherited_sockets()
        settings = load_settings(flags, config)
        assert settings.data_dir is not None
        server = Server(
            collector(settings.data_dir) if app is None else load_app(app),
            settings,
            sockets=sockets,
        )
        log_to_stderr(settings)
        _start_with_signals(server)

    systemd.notify("READY=1")
    _say(server, _welcome(server, app, settings.data_dir))
    if not server.wait():
        os._exit(1)  # A handler is still running, and an orderly exit might wait for it.


def _start_with_signals(server: Server) -> None:
    """The handlers go in first, since a peer can connect before start() returns."""
    started = stopping = False

    def stop(*_: object) -> None:
        nonlocal stopping
        again, stopping = stopping, True
        server.request_stop()
        if not again:
            systemd.notify("STOPPING=1")
            _say(
                server, "Stopping once what has arrived is handled. A second signal stops at once."
            )
        elif not started:
            _say(server, "Abandoned the start: the app's lifespan had not reached its yield.")
            os._exit(1)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    server.start()
    started = True


def _say(server: Server, text: str) -> None:
    """Safe in a signal handler, as print is not. The same Ctrl-C may have ended a `| tee`."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"{notice(text, server.settings)}\n"))


def _welcome(server: Server, app: str | None, data_dir: Path) -> str:
    settings = server.settings
    host = LOOPBACK_FOR.get(server.host, server.host)
    lines = [
        f"Bucketwheel is listening on {server.address}",
        f"It runs {app or 'the collector'} under {server.paradigm_name}, "
        f"on up to {server.threads:,} threads. Ctrl-C stops it.",
    ]
    if server.admin_url is not None:
        lines.append(f"Its admin API is at {server.admin_url}; token in {data_dir / TOKEN_FILE}")
    guards = {
        "a PROXY header from its proxies": settings.proxy_from,
        "TLS": settings.tls_cert,
        "a client certificate": settings.tls_client_ca,
        "HELLO <device-id> <token>": app is None and settings.device_secret_file,
    }
    if required := [name for name, is_set in guards.items() if is_set]:
        return "\n".join([*lines, f"It requires {', '.join(required)}."])  # So nc would not do.
    if app is not None:
        return "\n".join([*lines, f"Try, in another terminal: nc {host} {server.port}"])
    folder = "" if data_dir == DEFAULT_DATA_DIR else f" --data-dir {shlex.quote(str(data_dir))}"
    address = f"--port {server.port}" + ("" if host == "127.0.0.1" else f" --host {host}")
    return "\n".join(
        [
            *lines,
            f"Readings go to {data_dir / DATABASE_FILE}. Try, in another terminal:",
            f"  nc {host} {server.port}    # then type HELLO meter-1, and a reading on each line",
            f"  {_own_command()} readings{folder}",
            f"  {_own_command()} simulate {address} --devices 100 --rate 1 --seconds 5",
        ]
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
