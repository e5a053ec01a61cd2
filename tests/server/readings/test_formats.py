"""The compiled formats print what the standard library would."""

import csv
import json
from datetime import UTC, datetime

from hypothesis import example, given
from hypothesis import strategies as st

from bucketwheel.server import Reading
from bucketwheel.server.readings.formats import csv_cell, csv_lines, iso_time, json_lines
from bucketwheel.server.readings.reading import as_json
from bucketwheel.server.readings.rows import TIMES

texts = st.text() | st.text('"\\,: ;=\x7f\x9b\n')
# Python and msgspec spell an exponent differently.
scalars = st.none() | st.booleans() | st.integers() | st.floats(1e-3, 1e15) | texts
data = st.dictionaries(texts, scalars | st.lists(scalars, max_size=3), max_size=3)
readings = st.builds(Reading, texts, texts | st.binary(), data=data, id=st.integers(1, 2**63 - 1))


@given(readings)
def test_json(reading):
    assert list(json_lines([reading])) == [json.dumps(as_json(reading))]


@given(readings)
def test_csv(reading):
    [row] = csv.DictReader(csv_lines([reading]))
    assert row["device"] == csv_cell(reading.device)
    assert json.loads(row["data"]) == reading.data
    assert None not in (*row, *row.values())  # No cell too many or too few.


@given(st.floats(*TIMES))
@example(86_399.9999996)
@example(-0.0004)
@example(1_772_357_400.123)
def test_times(seconds):
    expected = datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
    assert iso_time(seconds) == expected.replace("+00:00", "Z")
