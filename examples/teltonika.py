"""Teltonika trackers, Codec 8 and 8E: prints each packet as a line of JSON, then acknowledges it.

    TELTONIKA_ALLOW=356307042441013,356307042441014 bucketwheel serve examples/teltonika.py

    login    length (2) | IMEI                                          ->  01, or 00 to refuse
    packet   00000000 | N (4) | codec, count, records, count | CRC (4)  ->  count (4)

A tracker deletes the records that are acknowledged, and sends them again on any other count.
Without TELTONIKA_ALLOW, every IMEI is admitted.
"""

import json
import os
import threading

from fastcrc import crc16

from bucketwheel.server import Accept, App, Connection, Device, LengthField, Reject

RECORD_CODECS = (b"\x08", b"\x8e", b"\x10")
COMMAND_CODECS = (b"\x0c", b"\x0d", b"\x0e", b"\x0f")  # These get no count.
SEND_AGAIN = bytes(4)

allow = os.environ.get("TELTONIKA_ALLOW")
allowed = None if allow is None else set(allow.replace(",", " ").split())
printing = threading.Lock()

app = App(
    framing=LengthField(
        offset=4, size=4, trailer=4, magic=(0, bytes(4)), keepalive=b"\xff", max_size=12 + 32 * 1024
    )
)


@app.login(framing=LengthField(size=2, max_size=2 + 32))
def login(connection: Connection, frame: bytes) -> Accept | Reject:
    imei = frame[2:]
    if imei.isdigit() and (allowed is None or imei.decode() in allowed):
        return Accept(imei.decode(), reply=b"\x01")
    return Reject(reply=b"\x00")


@app.message
def packet(device: Device, frame: bytes) -> bytes | None:
    body = frame[8:-4]
    codec = body[:1]
    if crc16.arc(body) != int.from_bytes(frame[-4:]):
        device.discard(frame, "its CRC is wrong")
    elif len(body) < 3 or body[1] != body[-1]:
        device.discard(frame, "its two counts differ")
    elif codec not in RECORD_CODECS + COMMAND_CODECS:
        device.discard(frame, "its codec is unknown")
    else:
        store(imei=device.id, codec=codec.hex(), count=body[1], data=body[2:-1].hex())
        return None if codec in COMMAND_CODECS else body[1].to_bytes(4)
    return None if codec in COMMAND_CODECS else SEND_AGAIN


def store(**fields: object) -> None:
    with printing:
        print(json.dumps(fields), flush=True)
