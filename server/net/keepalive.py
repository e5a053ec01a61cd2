"""Have the kernel find peers that have vanished. Accepted sockets inherit this from a listener."""

import socket

from bucketwheel.server.settings import Settings

LONGEST_MILLISECONDS = 2**31 - 1


def set_keepalive(listener: socket.socket, settings: Settings) -> None:
    idle, interval = settings.keepalive_idle, settings.keepalive_interval
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, idle > 0)
    if not idle:
        return
    options = {
        "TCP_KEEPIDLE": idle,
        "TCP_KEEPALIVE": idle,  # The same, on macOS.
        "TCP_KEEPINTVL": interval,
        "TCP_KEEPCNT": settings.keepalive_probes,
    }
    # No probe is sent while a reply is unacknowledged, so a peer that vanishes then would be kept
    # for a quarter of an hour. This option also ends a peer that is there and does not read, so it
    # must not undercut the write time-out.
    seconds = idle + interval * settings.keepalive_probes
    if 0 < settings.write_timeout <= seconds:
        options["TCP_USER_TIMEOUT"] = min(seconds * 1000, LONGEST_MILLISECONDS)
    for name, value in options.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def set_own_keepalive(fd: int, settings: Settings) -> None:
    """For a connection that may have been queued before its listener had the options."""
    accepted = socket.socket(fileno=fd)
    try:
        set_keepalive(accepted, settings)
    finally:
        accepted.detach()
