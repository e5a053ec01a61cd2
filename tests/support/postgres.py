"""A real PostgreSQL on loopback, which can be crashed and started again."""

import contextlib
import glob
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import uuid
from importlib.util import find_spec
from pathlib import Path

import psutil

from support.servers import require_server, reserve_port
from support.waiting import PATIENCE, eventually

MISSING = "PostgreSQL or psycopg is not installed"
USER, PASSWORD = "fleet", "tr0ub4dor-and-3"


def _programs():
    """The folder that holds them. Debian keeps it off the PATH."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")
    return Path(found).resolve().parent if found else None


def query(url, sql, *values):
    """Run one statement, commit it, and return its rows if it has any."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as database:
        cursor = database.execute(sql, values or None)
        return cursor.fetchall() if cursor.description else None


class Postgres:
    """`with Postgres() as postgres:` returns once `postgres.url`, which has a password, answers."""

    def __init__(self):
        require_server(_programs() and find_spec("psycopg"), MISSING)
        self._cleanup = contextlib.ExitStack()
        self._process = None
        self._user = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        with self._cleanup:
            # Not under tmp_path, which only the user who runs the tests may enter.
            self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
            if self._user:
                os.chown(self.folder, self._user["user"], self._user["group"])
            self.port = reserve_port(self._cleanup)
            self.url = f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/postgres"
            (self.folder / "password").write_text(PASSWORD)
            (self.folder / "password").chmod(0o644)
            flags = f"-D data -U {USER} --pwfile password -A password -E UTF8 --no-locale --no-sync"
            assert self._run("initdb", *flags.split()).wait() == 0, self.log
            self._cleanup.callback(self._stop)
            self.start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def new_url(self):
        """With an empty schema of its own, which is much quicker to make than a database."""
        schema = f"test_{uuid.uuid4().hex[:12]}"
        query(self.url, f"CREATE SCHEMA {schema}")
        return f"{self.url}?options=-csearch_path%3D{schema}"

    def start(self):
        """Start it, or after crash() start it again with its data."""
        import psycopg

        settings = [
            f"port={self.port}",
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "dynamic_shared_memory_type=mmap",  # So that a crash leaves nothing in /dev/shm.
            "jit=off",
        ]
        self._process = self._run("postgres", "-D", "data", *(f"--{each}" for each in settings))

        def is_ready():
            assert self._process.poll() is None, self.log
            with contextlib.suppress(psycopg.OperationalError):
                return query(self.url, "SELECT 1")

        eventually(is_ready)

    def crash(self):
        """kill -9 for each of its processes."""
        self._process.send_signal(signal.SIGSTOP)  # So that it starts no more of them.
        os.waitpid(self._process.pid, os.WUNTRACED)
        children = psutil.Process(self._process.pid).children()
        for child in children:
            child.kill()
        # They stay zombies, since their parent is stopped. By then they have let go of its memory.
        eventually(lambda: all(child.status() == psutil.STATUS_ZOMBIE for child in children))
        self._process.kill()
        self._process.wait(PATIENCE)

    def use_up_transaction_ids(self):
        """It then refuses every write, to avoid a wraparound."""
        query(self.url, "CREATE TABLE unreadable (a integer)")
        [(file,)] = query(self.url, "SELECT pg_relation_filepath('unreadable')")
        self._process.send_signal(signal.SIGINT)
        self._process.wait(PATIENCE)
        (self.folder / "data" / file).unlink()  # So that autovacuum cannot free the old ids.
        assert self._run("pg_resetwal", "-x", str(2**31 - 2**19), "data").wait() == 0, self.log
        self.start()

    def _stop(self):
        if self._process:
            self._process.send_signal(signal.SIGQUIT)  # At once, but it frees its shared memory.
            self._process.wait(PATIENCE)

    def _run(self, program, *arguments):
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(
                [_programs() / program, *arguments],
                cwd=self.folder,
                env={"PATH": os.environ["PATH"]},
                stdout=log,
                stderr=log,
                **self._user,
            )
