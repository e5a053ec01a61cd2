"""A scratch PostgreSQL on loopback, with its default durability. It needs the extra `postgres`."""

import glob
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from bucketwheel.loadtest.launch import LaunchError

MISSING = "PostgreSQL or psycopg is not installed"
USER, PASSWORD = "fleet", "tr0ub4dor-and-3"
PATIENCE_SECONDS = 30.0


def programs() -> Path | None:
    """Their folder, which Debian keeps off the PATH. None if they or psycopg are missing."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")
    return Path(found).resolve().parent if found and find_spec("psycopg") else None


def query(url: str, sql: str, *values: object) -> list[tuple[Any, ...]]:
    """Run one statement, commit it, and return its rows if it has any."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as database:
        cursor = database.execute(sql, values or None)
        return cursor.fetchall() if cursor.description else []


def reserve_port(cleanup: ExitStack) -> int:
    """On Linux it stays bound, so that nobody else is given it while the server is down."""
    holder = cleanup.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port: int = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return port


class Postgres:
    """`with Postgres() as postgres:` returns once `postgres.url`, which has a password, answers."""

    process: subprocess.Popen[bytes]

    def __init__(self) -> None:
        if not (found := programs()):
            raise LaunchError(f"{MISSING}. On Debian, run .ci/install-server postgresql initdb")
        self._programs = found
        self._cleanup = ExitStack()
        self._user: dict[str, Any] = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self) -> Self:
        with self._cleanup:
            # Not in a folder of the caller's, which `nobody` may be unable to enter.
            self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
            if self._user:
                os.chown(self.folder, self._user["user"], self._user["group"])
            self.port = reserve_port(self._cleanup)
            self.url = f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/postgres"
            (self.folder / "password").write_text(PASSWORD)
            (self.folder / "password").chmod(0o644)
            flags = f"-D data -U {USER} --pwfile password -A password -E UTF8 --no-locale --no-sync"
            if self._run("initdb", *flags.split()).wait():
                raise LaunchError(f"initdb failed:\n{self.log}")
            self.start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def sql(self, text: str, *values: object) -> list[tuple[Any, ...]]:
        """Run one statement, commit it, and return its rows if it has any."""
        return query(self.url, text, *values)

    def start(self) -> None:
        """Entering does this. After a crash, it starts the server again with its data."""
        import psycopg

        settings = [
            f"port={self.port}",
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "dynamic_shared_memory_type=mmap",  # So that a crash leaves nothing in /dev/shm.
            "jit=off",
        ]
        self.process = self._run("postgres", "-D", "data", *(f"--{each}" for each in settings))
        self._cleanup.callback(_stop, self.process)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError):
                self.sql("SELECT 1")
                return
            time.sleep(0.01)
        raise LaunchError(f"PostgreSQL did not start:\n{self.log}")

    def _run(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(
                [self._programs / program, *arguments],
                cwd=self.folder,
                env={"PATH": os.environ["PATH"]},
                stdout=log,
                stderr=log,
                **self._user,
            )


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGQUIT)  # At once, but it frees its shared memory.
    process.wait(PATIENCE_SECONDS)
