"""One reading, as an app puts it and as a store gives it back. No I/O."""

from binascii import a2b_base64, b2a_base64
from time import time as time_now
from typing import Any

from msgspec import Struct, field


class Reading(Struct, gc=False):
    """A row of the table `readings`. Only `device` and `payload` must be given."""

    device: str
    payload: bytes | str
    """This reading's own bytes, as they came."""
    protocol: str | None = None
    kind: str | None = None
    """Such as position, alarm, status, result, log, line or unknown."""
    time: float | None = None
    """When the device says it happened, in Unix seconds."""
    latitude: float | None = None
    longitude: float | None = None
    data: dict[str, Any] | None = None
    """JSON values by name."""
    received_at: float = field(default_factory=time_now)
    """In Unix seconds, by the server's clock."""
    id: int | None = None
    """The store gives it."""


def as_json(reading: Reading) -> dict[str, Any]:
    """Every field. A payload that is not text is null, and its bytes are in payload_base64."""
    payload = stored_payload(reading.payload)
    fields: dict[str, Any] = {
        "id": reading.id,
        "device": reading.device,
        "received_at": reading.received_at,
        "payload": payload,
        "protocol": reading.protocol,
        "kind": reading.kind,
        "time": reading.time,
        "latitude": reading.latitude,
        "longitude": reading.longitude,
        "data": reading.data,
    }
    if not isinstance(payload, str):
        fields["payload"] = None
        fields["payload_base64"] = b2a_base64(payload, newline=False).decode()
    return fields


def from_json(fields: dict[str, Any]) -> Reading:
    """The reverse of as_json()."""
    fields = dict(fields)
    if (encoded := fields.pop("payload_base64", None)) is not None:
        fields["payload"] = a2b_base64(encoded)
    return Reading(**fields)


def stored_payload(payload: bytes | str) -> bytes | str:
    """Text if it is UTF-8 without NUL, so that SQLite's own tools show all of it. Else bytes."""
    if isinstance(payload, str):
        return payload.encode() if "\0" in payload else payload
    try:
        return payload if 0 in payload else payload.decode()
    except UnicodeDecodeError:
        return payload
