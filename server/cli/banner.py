"""What `serve` says once it listens: where, what it runs, and something to try."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from bucketwheel.clients.admin_files import TOKEN_FILE
from bucketwheel.server.cli.sources import DEFAULT_DATA_DIR, folder_flag
from bucketwheel.server.cluster.role import own_name
from bucketwheel.server.collector import DATABASE_FILE
from bucketwheel.server.net.listeners import format_address
from bucketwheel.server.settings import Settings

LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Listening(NamedTuple):
    """What is known only once it has started."""

    host: str
    port: int
    admin_url: str | None
    paradigm_name: str
    threads: int


def welcome(app: str | None, settings: Settings, server: Listening, chose_port: bool) -> str:
    data_dir = settings.data_dir
    assert data_dir is not None
    host = LOOPBACK_FOR.get(server.host, server.host)
    lines = [
        f"Bucketwheel is listening on {format_address(server.host, server.port)}",
        f"It runs {app or 'the collector'} under {server.paradigm_name}, "
        f"on up to {server.threads:,} threads{_in_processes(settings)}. Ctrl-C stops it.",
    ]
    if settings.processes is not None:
        lines.append(f"To replace the workers with new code: kill -HUP {os.getpid()}")
    if settings.etcd:
        lines.append(f"It has joined the cluster as {own_name(settings)}, with data in {data_dir}")
    if chose_port:
        lines.append(f"It took the first free port from {settings.port}. Give --port to fix one.")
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
    folder = "" if data_dir == DEFAULT_DATA_DIR else f" {folder_flag(data_dir)}"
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
