"""How a serving process starts and ends: systemd's sockets and notices, and a bounded exit."""

import atexit
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.errors import StartupError
from bucketwheel.server.log_queue import close_logs, flush_logs
from bucketwheel.server.logs import log
from bucketwheel.server.server import (
    HURRIED_CLOSE_SECONDS,
    LEAST_CLOSING_SECONDS,
    TICK_SECONDS,
    Server,
)

FIRST_DESCRIPTOR = 3


def inherited_sockets() -> list[socket.socket]:
    """Take the sockets of a .socket unit. Programs that a handler starts will not get them."""
    owner, count, _ = (os.environ.pop(f"LISTEN_{name}", "") for name in ("PID", "FDS", "FDNAMES"))
    if owner != str(os.getpid()):
        return []
    try:
        sockets = [socket.socket(fileno=FIRST_DESCRIPTOR + n) for n in range(int(count or 0))]
    except (OSError, ValueError) as error:
        raise StartupError(
            f"LISTEN_FDS={count} does not count inherited sockets: {error}. "
            "Use only ListenStream= and ListenDatagram= in the .socket unit."
        ) from None
    for each in sockets:
        each.set_inheritable(False)
    return sockets


def notify(state: str) -> None:
    """Send a notice such as READY=1. It never blocks, and is safe in a signal handler."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        if address.startswith("@"):  # In Linux's abstract namespace.
            address = "\0" + address[1:]
        # If systemd does not hear, it says so itself, and that is no reason to stop serving.
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(state.encode(), socket.MSG_DONTWAIT, address)


def exit_now(status: int) -> NoReturn:
    """Wait for no thread and run no exit handler. Safe in a signal handler."""
    flush_logs()
    os._exit(status)


class Exit:
    """Make it before the app is imported, so that the app's exit handlers can still log."""

    def __init__(self) -> None:
        self._status = 1
        self._pid = os.getpid()
        atexit.register(self._finish_logging)

    def after(self, server: Server) -> None:
        """Return once the server has stopped cleanly. If it has not, end the process."""
        if not server.wait():
            exit_now(1)  # A handler may still be running, and an orderly exit might wait for it.
        self.succeed()
        _limit_exit(server.closing_seconds, lambda: server.is_hurried)

    def succeed(self) -> None:
        self._status = 0

    def fail(self) -> None:
        """An exception is about to end the process."""
        _limit_exit(LEAST_CLOSING_SECONDS, lambda: False)

    def _finish_logging(self) -> None:
        if os.getpid() != self._pid:
            return
        if not flush_logs():
            os._exit(self._status)  # logging.shutdown() would wait for a blocked handler's lock.
        close_logs()  # Their threads will not run during the rest of the exit.


def _limit_exit(seconds: float, is_hurried: Callable[[], bool]) -> None:
    """Python's own exit waits without limit for non-daemon threads, executors and exit handlers."""

    def watch() -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if is_hurried():
                deadline = min(deadline, time.monotonic() + HURRIED_CLOSE_SECONDS)
            time.sleep(TICK_SECONDS)
        # Daemons too: an executor's threads are waited for even if they are daemons.
        others = set(threading.enumerate()) - {threading.main_thread()}
        names = sorted(each.name for each in others if not each.name.startswith("bucketwheel"))
        log.error(
            "abandoned the app's threads and exit handlers. Its threads still running: %s",
            ", ".join(names) or "none",
        )
        exit_now(1)

    NamedThread("exit", watch).start()
