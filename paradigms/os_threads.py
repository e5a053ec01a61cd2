"""Threads that are named for what they own, both for Python and for the operating system.

Every use of the private names of `threading` is in this module.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bucketwheel.fastcore.thread_name import name_thread
from bucketwheel.fastcore.thread_start import start_thread

PREFIX = "bucketwheel-"
LONGEST_ROLE = 80
LONGEST_OS_NAME = 15

# So that a Python without these fails at the import, and not in the middle of a turn.
_running: dict[int, threading.Thread] = threading._active  # type: ignore[attr-defined]
assert isinstance(threading.Thread()._started, threading.Event)  # type: ignore[attr-defined]


class NamedThread(threading.Thread):
    """A daemon thread. Python shows it as bucketwheel-ROLE, and `top -H` as ROLE."""

    def __init__(self, role: str, target: Callable[..., object], *args: object) -> None:
        # The role may hold a device's id, and a name ends up in logs and terminals.
        self._role = _shortened(ascii(role)[1:-1], LONGEST_ROLE)
        super().__init__(None, target, PREFIX + self._role, args, daemon=True)

    def run(self) -> None:
        name_thread(_shortened(self._role, LONGEST_OS_NAME).encode())
        super().run()

    def start_without_waiting(self) -> None:
        """start() waits for the new thread to run: 10 ms, if a handler is computing."""
        self._started = _NotWaitedFor()
        self.start()


class _NotWaitedFor(threading.Event):
    def wait(self, timeout: float | None = None) -> bool:
        return True


class LightThread(NamedThread):
    """One that costs less to start, because fastcore starts it and not `threading`."""

    def start(self) -> None:
        self._alive = threading.Lock()
        self._alive.acquire()
        self._has_ended = False
        start_thread(self._begin)

    start_without_waiting = start

    def is_alive(self) -> bool:
        return not self._has_ended

    def join(self, timeout: float | None = None) -> None:
        if self._alive.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            self._alive.release()

    def _begin(self) -> None:
        self._ident, self._native_id = threading.get_ident(), threading.get_native_id()
        _running[self._ident] = self
        try:
            _run_with_hooks(self.run)
        except BaseException as error:
            arguments = type(error), error, error.__traceback__, self
            threading.excepthook(threading.ExceptHookArgs(arguments))
        finally:
            _running.pop(self._ident, None)
            self._has_ended = True
            self._alive.release()


@contextmanager
def running_thread(
    role: str, work: Callable[[], object], is_stopping: threading.Event, join_seconds: float
) -> Iterator[None]:
    """Run work() during the block. At its end, set the event and wait for work() to return."""
    thread = NamedThread(role, work)
    thread.start()
    try:
        yield
    finally:
        is_stopping.set()
        thread.join(join_seconds)


def run_on_bare_thread(os_name: bytes, work: Callable[[], object]) -> None:
    """Run work() on a thread from start_thread().

    Python has no object for such a thread, and so no name: making one would add a tenth to the cost
    of a request. If work() calls current_thread(), that makes a stand-in, which we must retire.
    """
    name_thread(os_name)
    try:
        _run_with_hooks(work)
    finally:
        if stand_in := _running.pop(threading.get_ident(), None):
            vars(stand_in).update(is_alive=lambda: False, join=lambda timeout=None: None)


def _run_with_hooks(work: Callable[[], object]) -> None:
    """Debuggers, profilers and coverage tools follow new threads through these."""
    if trace := threading.gettrace():
        sys.settrace(trace)
    if profile := threading.getprofile():
        sys.setprofile(profile)
    work()


def _shortened(name: str, most: int) -> str:
    """Keeps the end, which is where ids and addresses differ."""
    return name if len(name) <= most else f"{name[:4]}~{name[5 - most :]}"


# A forked child takes the forking thread's object for its main thread, and cannot exit cleanly with
# one that `threading` did not start. With none, it makes its own.
_hidden: dict[int, threading.Thread] = {}


def _hide_light_thread() -> None:
    if isinstance(_running.get(ident := threading.get_ident()), LightThread):
        _hidden[ident] = _running.pop(ident)


def _show_light_thread() -> None:
    if thread := _hidden.pop(ident := threading.get_ident(), None):
        _running[ident] = thread


os.register_at_fork(before=_hide_light_thread, after_in_parent=_show_light_thread)
