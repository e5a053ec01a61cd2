r"""RELP, rsyslog's acknowledged syslog. A sender resends whatever had no `rsp`.

1 open 30 relp_version=0\ncommands=syslog   ->  1 rsp 37 200 OK\nrelp_version=0\ncommands=syslog
2 syslog 9 <13>hello                        ->  2 rsp 6 200 OK, once the message is stored
3 close 0                                   ->  3 rsp 0, and then 0 serverclose 0
"""

import re
from datetime import tzinfo

from bucketwheel.server import App, BadRecord, Connection, Damaged, Device, Reading
from bucketwheel.server.protocols import syslog
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.base import OnReading, ProtocolApp, time_zone
from bucketwheel.server.protocols.fields import unknown
from bucketwheel.server.protocols.relp_framer import RelpFramer

FRAMING = RelpFramer()
HEADER = re.compile(rb"(\d{1,9}) ([a-z]{1,32}) (\d{1,9})(?: |\Z)")
# The specification says 1, but librelp offers 0 and refuses a server that answers with more.
OFFERS_VERSION_0 = re.compile(rb"[ \n]relp_version=0\b")


def decode(frame: bytes, device: str = "", zone: tzinfo | None = None) -> list[Reading]:
    """Of a frame without its last LF. `zone` is as for syslog."""
    header = HEADER.match(frame)
    if header is None or len(message := frame[header.end() :]) != int(header[3]):
        raise Damaged("it is not a RELP header and as many bytes as that says")
    if header[2] != b"syslog":
        return [] if header[2] in (b"open", b"close") else [unknown(device, frame, "relp")]
    readings = syslog.decode(message, device, zone)
    for reading in readings:
        reading.protocol = "relp"
    return readings


def answer(frame: bytes) -> bytes | None:
    number, command, _ = frame.split(b" ", 2)
    if not int(number):  # A hint, which must get no answer.
        return None
    if command == b"syslog":
        return number + b" rsp 6 200 OK"
    if command == b"open":
        version = 0 if OFFERS_VERSION_0.search(frame) else 1
        offers = b"relp_version=%d\nrelp_software=bucketwheel\ncommands=syslog" % version
        return response(number, b"200 OK\n" + offers)
    if command == b"close":
        return number + b" rsp 0\n0 serverclose 0"
    return response(number, b"500 unknown command")


def response(number: bytes, data: bytes) -> bytes:
    return b"%b rsp %d %b" % (number, len(data), data)


def refuse(connection: Connection, frame: bytes, error: BaseException) -> bytes | None:
    """rsyslog forgets a message on any answer, so only one that is kept as failed gets a 500."""
    if not isinstance(error, BadRecord):
        return None
    number, command, _ = frame.split(b" ", 2)
    return response(number, b"500 not stored") if command == b"syslog" else answer(frame)


def app(
    *, admit: Admit | None = None, on_reading: OnReading | None = None, zone: str | None = None
) -> App:
    """`zone` is that of RFC 3164's times."""
    senders_zone = None if zone is None else time_zone(zone)
    app = ProtocolApp("relp", FRAMING, admit, on_reading)
    app.identify_connection(app.sender)
    app.error(refuse)

    @app.message(batch=syslog.BATCH)
    def receive(device: Device, frames: list[bytes]) -> list[bytes | None]:
        id = device.id
        readings = [each for frame in frames for each in decode(frame, id, senders_zone)]
        try:
            app.store(device, readings)
        except BadRecord as error:  # It would get a 500, yet only a sink's refusal is then kept.
            raise RuntimeError(f"on_reading raised {error!r}") from error
        return [answer(frame) for frame in frames]

    return app
