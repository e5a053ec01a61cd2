"""Readings as text, JSON and CSV. Whatever a device sent stays text, wherever it is opened."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from bucketwheel.server.logs import printable
from bucketwheel.server.readings.reading import Reading, as_json

CSV_COLUMNS = "id,device,received_at,protocol,kind,time,latitude,longitude,data,payload,payload_hex"
# What a spreadsheet would run. Some take the full-width signs too. A number such as -5 is harmless.
SIGN = r"[-=+@\uff0d\uff1d\uff0b\uff20]"
FORMULA = re.compile(rf"(?![-+]?[0-9.]+\Z)\s*{SIGN}")
# Where the decimal mark is a comma, a spreadsheet splits on semicolons, even within our quotes.
SEMICOLON_BEFORE_FORMULA = re.compile(rf';(?![-+]?[0-9.]+(?:;|\Z))(?=[\s"]*{SIGN})')


def text_lines(readings: Iterable[Reading]) -> Iterator[str]:
    for reading in readings:
        if isinstance(reading.payload, bytes):
            payload = reading.payload.decode("latin-1").encode("unicode_escape").decode()
        else:
            payload = _escaped(reading.payload)
        parts = [iso_time(reading.received_at), printable(reading.device)]
        if reading.kind not in (None, "line"):
            parts.append(printable(reading.kind))
        if reading.latitude is not None and reading.longitude is not None:
            parts.append(f"{reading.latitude},{reading.longitude}")
        if reading.data:
            parts.append(json.dumps(reading.data))
        yield "  ".join([*parts, payload])


def json_lines(readings: Iterable[Reading]) -> Iterator[str]:
    # Unlike msgspec, json escapes all but printable ASCII, so the C1 controls too.
    return (json.dumps(as_json(reading)) for reading in readings)


def csv_lines(readings: Iterable[Reading]) -> Iterator[str]:
    yield f"\ufeff{CSV_COLUMNS}"  # Without the byte order mark, Excel does not read it as UTF-8.
    for reading in readings:
        payload = reading.payload
        row = [
            reading.id,
            csv_cell(reading.device),
            iso_time(reading.received_at),
            csv_cell(reading.protocol),
            csv_cell(reading.kind),
            None if reading.time is None else iso_time(reading.time),
            reading.latitude,
            reading.longitude,
            None if reading.data is None else json.dumps(reading.data).replace(";", r"\u003b"),
            csv_cell(payload) if isinstance(payload, str) else None,
            None if isinstance(payload, str) else f"0x{payload.hex()}",
        ]
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="").writerow(row)
        yield line.getvalue()


def geojson_lines(readings: Iterable[Reading]) -> Iterator[str]:
    """Of readings that have a position."""
    yield '{"type": "FeatureCollection", "features": ['
    for number, reading in enumerate(readings):
        point = {"type": "Point", "coordinates": [reading.longitude, reading.latitude]}
        feature = {"type": "Feature", "geometry": point, "properties": as_json(reading)}
        yield ("," if number else " ") + json.dumps(feature)
    yield "]}"


def iso_time(seconds: float) -> str:
    when = datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
    return when.replace("+00:00", "Z")


def _escaped(text: str) -> str:
    return printable(text.replace("\\", "\\\\"))


def csv_cell(text: str | None) -> str | None:
    if text is None:
        return None
    cell = SEMICOLON_BEFORE_FORMULA.sub(";'", _escaped(text))
    return f"'{cell}" if FORMULA.match(cell) else cell
