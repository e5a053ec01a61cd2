"""How a serving process ends: within a bounded time, and with its last log lines written."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.log_queue import close_logs, flush_logs
from bucketwheel.server.logs import log
from bucketwheel.server.server import (
    HURRIED_CLOSE_SECONDS,
    LEAST_CLOSING_SECONDS,
    TICK_SECONDS,
    Server,
)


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
