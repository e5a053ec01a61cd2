"""What systemd gives a service and wants from it. Outside systemd, both functions do nothing."""

import os
import socket
from contextlib import suppress

from bucketwheel.server.errors import StartupError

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
            "Use only ListenStream= in the .socket unit."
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
