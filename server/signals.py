"""The signals that stop or reload a server."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
PR_SET_PDEATHSIG = 1


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """A thread or process that is started in the block begins with them blocked."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def on_stop_signals(function: Callable[[int], None]) -> None:
    """Call it with 1 for the first signal, and 2 for the second.

    SIGHUP is left alone under nohup, or if the app has a handler for it.
    """
    count = 0

    def handle(number: int, _: object) -> None:
        nonlocal count
        # A terminal that closes sends SIGHUP twice: from the shell and from the kernel.
        if not (count and number == signal.SIGHUP):
            count += 1
            function(count)

    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, handle)


def end_with_parent(parent: int, number: int) -> None:
    """On Linux, have the kernel send this process that signal when its parent exits."""
    if sys.platform == "linux":
        import ctypes  # Only a child process pays for it.

        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        os._exit(1)
