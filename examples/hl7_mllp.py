"""HL7 v2 over MLLP: prints each message as a line of JSON, then acknowledges it.

    bucketwheel serve examples/hl7_mllp.py

One socket may carry many senders, so each message names its own, in MSH-3 and MSH-4. The answer is
AA once the message is printed, and AE if it was not.
"""

import json
import re
import secrets
import threading
import time
from collections import defaultdict

from bucketwheel.server import MLLP, App, Connection, Device, FramingError

# MSH, the field separator, and the fields. A BOM or a blank line may come first.
HEADER = re.compile(rb"(?:\xef\xbb\xbf)?\s*MSH([!-~])([^\r\n\x1c]*)")

app = App(framing=MLLP())
printing = threading.Lock()


@app.identify
def sender(connection: Connection, frame: bytes) -> str:
    if not (msh := header(frame)):
        raise ValueError("an HL7 message must start with an MSH segment")
    return text(msh[3] + b"|" + msh[4])


@app.message
def message(device: Device, frame: bytes) -> bytes:
    store(sender=device.id, control_id=text(header(frame)[10]), message=text(frame))
    return acknowledgement(frame, b"AA")


@app.error
def refuse(connection: Connection, frame: bytes, error: BaseException) -> bytes | None:
    return None if isinstance(error, FramingError) else acknowledgement(frame, b"AE")


def header(frame: bytes) -> defaultdict[int, bytes]:
    """The fields of the MSH segment by HL7's numbers, in which the separator is MSH-1."""
    match = HEADER.match(frame)
    fields = [match[1], *match[2].split(match[1], 12)] if match else []
    return defaultdict(bytes, enumerate(fields, start=1))


def acknowledgement(frame: bytes, code: bytes) -> bytes:
    msh = header(frame)
    separator, encoding = msh[1] or b"|", msh[2] or rb"^~\&"
    component = encoding[:1]
    kind = component.join([b"ACK", *msh[9].split(component, 2)[1:2]])
    now, own_id = time.strftime("%Y%m%d%H%M%S%z").encode(), secrets.token_hex(10).encode()
    route = [msh[5], msh[6], msh[3], msh[4]]
    segments = [
        [b"MSH", encoding, *route, now, b"", kind, own_id, msh[11] or b"P", msh[12] or b"2.5"],
        [b"MSA", code, msh[10]],
    ]
    return b"".join(separator.join(fields) + b"\r" for fields in segments)


def text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")  # Keeps the bytes of any other character set.


def store(**fields: object) -> None:
    with printing:
        print(json.dumps(fields), flush=True)
