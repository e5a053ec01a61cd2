import csv
import json
import re
import signal
import subprocess
from contextlib import closing

import pytest

from bucketwheel.server import Reading, StartupError
from bucketwheel.server.cli.readings import moment
from bucketwheel.server.readings.formats import csv_lines
from bucketwheel.server.urls import ServiceUrl
from support.process import COMMAND, environment, run, running
from support.readings import lines, opened
from support.waiting import PATIENCE


@pytest.fixture
def store(tmp_path):
    (tmp_path / "bucketwheel-data").mkdir()
    with opened(tmp_path / "bucketwheel-data/readings.db") as store:
        yield store


def test_text_shows_each_reading_on_one_harmless_line(tmp_path, store):
    store.write(lines("[red]m", "21.5 °C [/b]".encode(), b"\x1b[2J\\", "\x9b\u202e".encode()))
    store.write(lines("n", b"\xff\0\x1b"))
    shown = run("readings", cwd=tmp_path).stdout.splitlines()
    assert [re.sub(r"^\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}Z  ", "", line) for line in shown] == [
        "[red]m  21.5 °C [/b]",
        r"[red]m  \x1b[2J\\",
        r"[red]m  \x9b\u202e",
        r"n  \xff\x00\x1b",
    ]


def test_json_of_one_device_loses_no_byte(tmp_path, store):
    store.write(lines("other", b"1"))
    store.write(lines("007", "é\x9b".encode(), b"\xff\0"))
    shown = run("readings", "007", "--json", cwd=tmp_path).stdout
    assert shown.isascii()
    rows = [json.loads(line) for line in shown.splitlines()]
    assert all(isinstance(row.pop("received_at"), float) for row in rows)
    unset = dict.fromkeys(["protocol", "kind", "time", "latitude", "longitude", "data"])
    assert rows == [
        {"id": 2, "device": "007", "payload": "é\x9b", **unset},
        {"id": 3, "device": "007", "payload": None, "payload_base64": "/wA=", **unset},
    ]


def test_follow_shows_the_last_readings_then_all_new_ones(tmp_path, store):
    store.write(lines("m", b"older", b"old"))
    with running("readings", "m", "--follow", "--last", 1, cwd=tmp_path) as follower:
        follower.expect("old")
        store.write(lines("other", b"unwanted"))
        store.write(lines("m", b"next", b"new"))
        follower.expect("new")
        follower.stop(signal.SIGINT)
    assert [line.split()[1:] for line in follower.output.splitlines()] == [
        ["m", "old"],
        ["m", "next"],
        ["m", "new"],
    ]


def test_a_closed_pipe_ends_it_quietly(tmp_path, store):
    store.write(lines("m", b"x" * 1000) * 1000)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([COMMAND, "readings"], cwd=tmp_path, env=environment(), **pipes) as cat:
        cat.stdout.readline()
        cat.stdout.close()
        assert cat.stderr.read() == b""
        assert cat.wait(PATIENCE) == -signal.SIGPIPE


def test_no_match_is_said_on_stderr(tmp_path, store):
    result = run("readings", "nobody", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "")
    assert "No readings from nobody" in result.stderr


def test_a_wrong_folder_is_explained_and_not_made(tmp_path):
    result = run("readings", cwd=tmp_path, env={"BUCKETWHEEL_DATA_DIR": "typo"})
    assert result.returncode == 1
    assert result.stderr.startswith("bucketwheel: There is no typo/readings.db")
    assert list(tmp_path.iterdir()) == []


def test_csv_gives_a_spreadsheet_no_formula(tmp_path, store):
    typed = ["=1+1", " @SUM(A1)", "-2+3", "+cmd|' /C calc'!A0", "\t=1", "-18.5", 'a,"b"\r\n°C']
    store.write([*lines("=m", *typed, kind="@k", time=0), Reading("n", b"\xff", data={"a": 1})])
    shown = run("readings", "--csv", cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert shown.startswith("\ufeffid,device,")
    *rows, last = csv.DictReader(shown[1:].splitlines())
    assert [row["payload"] for row in rows] == [
        *(f"'{each}" for each in typed[:4]),
        "\\t=1",
        "-18.5",
        'a,"b"\\r\\n°C',
    ]
    assert {(row["device"], row["kind"], row["time"]) for row in rows} == {
        ("'=m", "'@k", "1970-01-01T00:00:00.000Z")
    }
    assert (last["payload"], last["payload_hex"], last["data"]) == ("", "0xff", '{"a": 1}')


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("x;=1+1;y", "x;'=1+1;y"),
        ("=1; @A1;-2+3", "'=1;' @A1;'-2+3"),
        ('x;"=1+1";y', 'x;\'"=1+1";y'),
        ("21.5;-3;+4.5", "21.5;-3;+4.5"),
    ],
)
def test_csv_has_no_formula_when_it_is_split_on_semicolons(typed, shown):
    printed = list(csv_lines([Reading(typed, typed, typed, typed, data={typed: typed})]))
    [row] = csv.DictReader(printed)
    assert {row[name] for name in ("device", "payload", "protocol", "kind")} == {shown}
    assert ";" not in row["data"] and json.loads(row["data"]) == {typed: typed}


def test_geojson_has_the_last_positions_with_longitude_first(tmp_path, store):
    store.write([Reading("m", b"", latitude=n, longitude=0) for n in range(3)] + lines("m", b"x"))
    shown = json.loads(run("readings", "--geojson", "--last", 2, cwd=tmp_path).stdout)
    assert shown["type"] == "FeatureCollection"
    assert [each["geometry"]["coordinates"] for each in shown["features"]] == [[0, 1], [0, 2]]


def test_the_filters_reach_postgresql(tmp_path, postgres_url):
    from bucketwheel.server.readings.postgres import PostgresStore

    with closing(PostgresStore(ServiceUrl(postgres_url))) as store:
        for day in range(3):
            when = {"received_at": day * 86400 + 1}
            store.write(lines("m-1", str(day), kind="alarm", **when) + lines("m-2", "x", **when))
    flags = "m-*", "--kind=alarm", "--since=1970-01-02", "--until=1970-01-02"
    shown = run("readings", *flags, "--store", postgres_url, cwd=tmp_path)
    assert shown.stdout == "1970-01-02T00:00:01.000Z  m-1  alarm  1\n"


NOON = 1_772_366_400  # On 2026-03-01.


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        *((each, NOON - 7200) for each in ["2h", " 2H ", "120 min ago", "-2h", "1772359200.0"]),
        *((each, NOON - 12 * 3600) for each in ["2026-03-01", "20260301", "Today"]),
        *((each, NOON) for each in ["2026-03-01 12:00", "2026-03-01t12:00:00.000z", "now"]),
        ("2026-03-01T14:00+02:00", NOON),
        ("1w", NOON - 7 * 86400),
        ("1y", NOON - 365 * 86400),
        *((each, NOON - 5400) for each in ["90m", "90m AGO", "90 MIN"]),
    ],
)
def test_a_time_as_people_type_it(typed, seconds):
    assert moment(typed, "--since", NOON) == seconds


@pytest.mark.parametrize("typed", ["", "2", "2026", "01/03/2026", "2026-02-30", "1e999d", "nan"])
def test_an_unclear_time_is_refused(typed):
    with pytest.raises(StartupError, match="--since must be a time ago such as 2h"):
        moment(typed, "--since", NOON)


@pytest.mark.parametrize("typed", ["6M", "-6 M ", "6M ago"])
def test_a_capital_m_is_not_taken_for_minutes(typed):
    with pytest.raises(StartupError, match="Write 30min for minutes, or 180d for six months"):
        moment(typed, "--until", NOON)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--csv --json", "only one of"),
        ("--geojson --follow", "cannot --follow"),
        ("--last=-1", "--last must be a whole number"),
        ("--since 1h --until 2h", "Swap them"),
        ("postgresql://u:s3cret@h/db", "Put --store before postgresql://***@h/db"),
    ],
)
def test_flags_that_make_no_sense_are_explained(tmp_path, flags, said):
    result = run("readings", *flags.split(), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert said in result.stderr
