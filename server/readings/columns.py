"""Check a batch of readings, and turn it into the columns that either store writes. No I/O.

This runs for every reading, so it works on whole columns, with loops that are in C.
"""

import math
from collections.abc import Iterable, Sequence
from types import NoneType
from typing import Any, NamedTuple

import msgspec

from bucketwheel.fastcore.errors import BadRecord
from bucketwheel.server.readings.nesting import LONGEST_SHALLOW_TEXT, MOST_DEPTH, is_too_deep
from bucketwheel.server.readings.reading import Reading

# The years 2 to 9998, which a datetime can hold in any time zone.
TIMES = (-62_104_060_800, 253_370_764_800)
DEGREES = (-360, 360)

_encoder = msgspec.json.Encoder()


class Columns(NamedTuple):
    """In the order of Reading's fields."""

    device: Sequence[str]
    payload: Sequence[bytes | str]
    protocol: Sequence[str | None]
    kind: Sequence[str | None]
    time: Sequence[float | None]
    latitude: Sequence[float | None]
    longitude: Sequence[float | None]
    data: Sequence[str | None]  # As JSON.
    received_at: Sequence[float]


def checked_columns(readings: Sequence[Reading]) -> Columns:
    """Of one reading or more. Raises BadRecord if any has a field that cannot be stored."""
    _check_types("a record", readings, Reading)
    payloads: Sequence[Any] = [each.payload for each in readings]
    if _check_types("payload", payloads, bytes, str, bytearray, memoryview) - {bytes, str}:
        payloads = [each if isinstance(each, str) else bytes(each) for each in payloads]
    columns = Columns(
        [each.device for each in readings],
        payloads,
        [each.protocol for each in readings],
        [each.kind for each in readings],
        [each.time for each in readings],
        [each.latitude for each in readings],
        [each.longitude for each in readings],
        _as_json([each.data for each in readings]),
        [each.received_at for each in readings],
    )
    _check_types("device", columns.device, str)
    _check_types("protocol", columns.protocol, str, NoneType)
    _check_types("kind", columns.kind, str, NoneType)
    _check_numbers("time", columns.time, TIMES, NoneType)
    _check_numbers("latitude", columns.latitude, DEGREES, NoneType)
    _check_numbers("longitude", columns.longitude, DEGREES, NoneType)
    _check_numbers("received_at", columns.received_at, TIMES)
    return columns


def _check_types(name: str, values: Iterable[object], *allowed: type) -> set[type]:
    """Returns the types that are there."""
    found = set(map(type, values))
    for each in found:
        if not issubclass(each, allowed):
            raise BadRecord(f"{name} must be of type {allowed[0].__name__}, not {each.__name__}")
    return found


def _check_numbers(
    name: str, values: Sequence[float | None], limits: tuple[int, int], *allowed: type
) -> None:
    _check_types(name, values, float, int, *allowed)
    numbers = list(filter(None, values))
    least, most = limits
    # min() and max() can pass over a NaN, and a sum cannot.
    if numbers and not (
        least <= min(numbers) and max(numbers) <= most and math.isfinite(sum(numbers))
    ):
        raise BadRecord(f"{name} must be a number from {least:,} to {most:,}")


def _as_json(values: list[dict[str, Any] | None]) -> Sequence[str | None]:
    if _check_types("data", values, dict, NoneType) == {NoneType}:
        return [None] * len(values)
    try:
        lines = _encoder.encode_lines(values).decode()
        texts = lines.split("\n")[:-1]
        if len(texts) != len(values):
            raise ValueError("it has a msgspec.Raw with a line break")
        if max(map(len, texts)) > LONGEST_SHALLOW_TEXT and any(map(is_too_deep, texts)):
            raise BadRecord(f"data is nested more than {MOST_DEPTH} deep")
        if "null" not in lines:
            return texts
        # msgspec writes null for NaN and the infinities too.
        for value, text in zip(values, texts, strict=True):
            if value and "null" in text:
                _check_finite(msgspec.to_builtins(value))
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        raise BadRecord(f"data is not JSON: {error}") from None
    return [None if text == "null" else text for text in texts]


def _check_finite(value: object) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"it holds {value}")
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            _check_finite(each)
