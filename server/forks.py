"""The stop signals, and what a child process inherits.

A forked child, such as a multiprocessing pool's, inherits the signal handlers, so it would survive
its pool's SIGTERM or pass that on to the server. It also inherits every descriptor, so it would
keep the port, the connections and the locks after the server had gone. While a guard is in place, a
child starts with neither.

Only the forking thread exists in a child, and any lock may have been held, so nothing here locks.
Descriptors are replaced by /dev/null and not closed, because objects in the child still have their
numbers, and would close or write to whatever was opened next.
"""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from bucketwheel.fastcore.child_signals import obey_only_parent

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


WILDCARDS = ("0.0.0.0", "::")


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


Owner = TypeVar("Owner", bound=HasDescriptor)


@dataclass(frozen=True, eq=False)
class _Guard:
    addresses: list[tuple[object, Any]]  # Each listener's family and type, and its local address.
    spared: list[socket.socket]


_guards: list[_Guard] = []
_withheld: WeakSet[HasDescriptor] = WeakSet()
_forking = threading.local()


def guard(
    listeners: Iterable[socket.socket], spared: Iterable[socket.socket] = ()
) -> Callable[[], None]:
    """Withhold the listeners, their copies and all that they accept. Returns what undoes this.

    `spared` are copies that belong to the program. Sockets are recognised by their local address,
    so accepting a connection costs nothing more.
    """
    added = _Guard([((x.family, x.type), x.getsockname()) for x in listeners], list(spared))
    _guards.append(added)
    return lambda: _guards.remove(added)


def withhold(owner: Owner) -> Owner:
    """Withhold one file or socket, for as long as it is open."""
    _withheld.add(owner)
    return owner


def _block_signals() -> None:
    """Python discards a signal that reaches a child before the child's fork hooks have run."""
    _forking.parent = os.getpid()
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if _guards else None


def _restore_signals() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _detach_child() -> None:
    if _forking.mask is None:
        return
    signal.set_wakeup_fd(-1)
    for number in STOP_SIGNALS:
        # An ignored one stays so, as under nohup, and so does Python's own for Ctrl-C.
        handler = signal.getsignal(number)
        if callable(handler) and handler is not signal.default_int_handler:
            signal.signal(number, signal.SIG_DFL)
            obey_only_parent(number, _forking.parent)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    descriptors = {*_open_descriptors(_withheld), *_guarded_sockets()}
    null = os.open(os.devnull, os.O_RDWR)
    for fd in descriptors:
        os.dup2(null, fd, inheritable=False)
    if null not in descriptors:
        os.close(null)
    _guards.clear()
    _withheld.clear()


def _open_descriptors(owners: Iterable[HasDescriptor]) -> Iterator[int]:
    for owner in owners:
        with suppress(ValueError):  # A closed file raises, and a closed socket gives -1.
            if (fd := owner.fileno()) >= 0:
                yield fd


def _guarded_sockets() -> set[int]:
    found = _sockets()
    guarded = set()
    for each in _guards:
        spared = set(_open_descriptors(each.spared))
        for kind, address in each.addresses:
            guarded |= {
                fd
                for fd, its_kind, its_address in found
                if its_kind == kind and _covers(address, its_address) and fd not in spared
            }
    return guarded


def _sockets() -> list[tuple[int, object, Any]]:
    """The descriptor, family and type, and local address of each one in the process."""
    found: list[tuple[int, object, Any]] = []
    # Under a default time-out, wrapping a socket would make it non-blocking, in the parent too.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    for fd in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # It is not a socket.
            wrapped = socket.socket(fileno=fd)
            try:
                found.append((fd, (wrapped.family, wrapped.type), wrapped.getsockname()))
            finally:
                wrapped.detach()
    socket.setdefaulttimeout(timeout)
    return found


def _covers(listening: Any, local: Any) -> bool:
    if isinstance(listening, tuple) and listening[0] in WILDCARDS:
        return bool(listening[1] == local[1])
    return bool(listening == local)


os.register_at_fork(
    before=_block_signals, after_in_parent=_restore_signals, after_in_child=_detach_child
)
