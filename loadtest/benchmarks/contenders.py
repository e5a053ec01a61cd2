"""The servers under test, and the command that starts each. Bucketwheel keeps its defaults."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

PACKAGE = "bucketwheel.loadtest.benchmarks"
WITH_FOLDER = ("env", "BENCHMARK_FOLDER={scratch}")  # For a handler that stores.
NO_GIL = ", no GIL"


@dataclass(frozen=True)
class Contender:
    name: str
    peer: str | None = None  # Its module in peers/. Without one, the name is a paradigm.
    free_threaded_python: str | None = None

    @property
    def label(self) -> str:
        return self.name + NO_GIL if self.free_threaded_python else self.name

    def without_gil(self, python: str) -> "Contender":
        return replace(self, free_threaded_python=python)

    def command(
        self, handler: str, *, python_framer: bool = False, pem: Path | None = None
    ) -> list[str]:
        """With the places that `launch` fills in. A peer's framing is always in Python."""
        python = [*WITH_FOLDER, self.free_threaded_python or sys.executable, "-m"]
        if self.peer:
            tls = [str(pem)] if pem else []
            return [*python, f"{PACKAGE}.peers.{self.peer}", "{port}", handler, *tls]
        app = f"{handler}_with_python_framer" if python_framer else handler
        flags = ["--paradigm", self.name, "--port", "{port}", "--data-dir", "{scratch}"]
        tls = ["--tls-cert", str(pem)] if pem else []
        return [*python, "bucketwheel", "serve", f"{PACKAGE}.apps:{app}", *flags, *tls]


POOL = Contender("thread-pool")
SOCKETSERVER = Contender("socketserver", "with_socketserver")
INLINE = Contender("uvloop inline", "with_uvloop_inline")
GEVENT = Contender("gevent", "with_gevent")
COROUTINES = Contender("uvloop + coroutines", "with_uvloop_async")
SHARED_COMMIT = Contender("uvloop + shared commit", "with_uvloop_commit")
FLOOR = Contender("native floor", "with_floor")

PARADIGMS = (
    POOL,
    Contender("thread-per-connection"),
    Contender("thread-per-object"),
    Contender("thread-per-request"),
)
PEERS = (
    SOCKETSERVER,
    Contender("uvloop + executor", "with_uvloop_executor"),
    INLINE,
    Contender("trio", "with_trio"),
    Contender("Twisted", "with_twisted"),
    GEVENT,
)
SERVERS = (*PARADIGMS, *PEERS)
ALSO_WITHOUT_GIL = (POOL, SOCKETSERVER, INLINE)
