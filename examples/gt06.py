"""GT06 trackers, with a framer of their own: prints each packet as a line of JSON.

    bucketwheel serve examples/gt06.py

    78 78 | length (1) | type, content, serial (2), CRC (2) | 0D 0A
    79 79 | length (2) | the same

The start and stop bytes can occur anywhere, so only the CRC tells a frame from noise.
"""

import json
import re
import threading

from fastcrc import crc16

from bucketwheel.server import Accept, App, Connection, Device, Framer, Reject

LOGIN, HEARTBEAT, ALARM = 0x01, 0x13, 0x16
START = re.compile(rb"\x78\x78|\x79\x79|[\x78\x79]?\Z")  # Or where one may yet begin.
STOP = b"\r\n"


class GT06(Framer):
    """Frames and replies are type, content and serial. The framer owns the rest."""

    max_size = 8192

    def split(self, data: bytearray, eof: bool) -> tuple[bytearray | None, int]:
        if (start := START.search(data)) and start.start():
            return None, start.start()
        header = 3 if data[0] == 0x78 else 4
        stated = header + int.from_bytes(data[2:header]) + len(STOP)
        for end in (stated, stated + 2):  # Some firmware leaves the CRC out of the length.
            if len(data) < header or len(data) < end <= self.max_size:
                return None, 1 if eof else 0  # With no more to come, this was a false start.
            plausible = header + 7 <= end <= self.max_size and data[end - 2 : end] == STOP
            if plausible and data[end - 4 : end] == seal(data[2 : end - 4]):
                return data[header : end - 4], end
        return None, 1

    def encode(self, reply: bytes) -> bytes:
        start, width = (b"\x78\x78", 1) if len(reply) + 2 < 256 else (b"\x79\x79", 2)
        checked = (len(reply) + 2).to_bytes(width) + reply
        return start + checked + seal(checked)


def seal(checked: bytes | bytearray) -> bytes:
    return crc16.ibm_sdlc(checked).to_bytes(2) + STOP


app = App(framing=GT06(), resends=False)  # A tracker sends each position only once.
printing = threading.Lock()


@app.login
def login(connection: Connection, frame: bytes) -> Accept | Reject:
    if frame[0] != LOGIN or len(frame) < 1 + 8 + 2:
        return Reject()
    return Accept(imei(frame), reply=acknowledgement(frame))


@app.message
def packet(device: Device, frame: bytes) -> bytes | None:
    if frame[0] != LOGIN:
        serial = int.from_bytes(frame[-2:])
        store(imei=device.id, type=frame[:1].hex(), serial=serial, content=frame[1:-2].hex())
    elif imei(frame) != device.id:
        raise ValueError("a second login names another tracker")
    return acknowledgement(frame) if frame[0] in (LOGIN, HEARTBEAT, ALARM) else None


def imei(login: bytes) -> str:
    return login[1:9].hex().removeprefix("0")  # Fifteen digits in eight bytes of BCD.


def acknowledgement(frame: bytes) -> bytes:
    return frame[:1] + frame[-2:]


def store(**fields: object) -> None:
    with printing:
        print(json.dumps(fields), flush=True)
