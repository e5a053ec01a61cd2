"""Syslog over UDP, TCP and TLS. Nothing is acknowledged.

It never sends a byte. A sender that closes with one unread resets the connection, and loses what
it has not yet sent.
"""

from datetime import tzinfo
from typing import Literal

from bucketwheel.server import App, Device, Reading, StartupError, Syslog
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.base import OnReading, ProtocolApp, time_zone
from bucketwheel.server.protocols.syslog_parser import parse

FRAMING = Syslog()
BATCH = 256  # Under --device-backlog, so that one sender's messages are parsed during a commit.


def decode(frame: bytes, device: str = "", zone: tzinfo | None = None) -> list[Reading]:
    """Any text is a message. `zone` is for a time that names none, and None is this host's."""
    time, data = parse(frame, zone)
    if len(data) == 1 and not data["message"]:
        return []
    return [Reading(device, frame, "syslog", "log", time, None, None, data)]


def app(
    *,
    admit: Admit | None = None,
    on_reading: OnReading | None = None,
    zone: str | None = None,
    trailer: Literal["auto", "lf", "nul", "count"] = "auto",
) -> App:
    """`zone` is that of RFC 3164's times. `trailer` is the framer's, for TCP and TLS."""
    try:
        framing = Syslog(trailer=trailer)
    except ValueError as error:
        raise StartupError(f"{error}.") from None
    senders_zone = None if zone is None else time_zone(zone)
    app = ProtocolApp("syslog", framing, admit, on_reading, resends=False)
    app.identify_connection(app.sender)

    @app.message(batch=BATCH)
    def receive(device: Device, frames: list[bytes]) -> None:
        id = device.id
        app.store(device, [each for frame in frames for each in decode(frame, id, senders_zone)])

    return app
