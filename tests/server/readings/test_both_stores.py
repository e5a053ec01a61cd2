"""What SQLite and PostgreSQL must do alike: store, refuse, find and expire."""

import json
import math
import random
import time
from contextlib import closing
from fnmatch import fnmatchcase

import pytest
from msgspec import Raw
from msgspec.structs import replace

from bucketwheel.server import BadRecord, Reading
from bucketwheel.server.readings.search import Selection
from support.postgres import query
from support.readings import execute, lines, storing_app
from support.waiting import eventually


def payloads(readings):
    return [reading.payload for reading in readings]


def test_every_field_comes_back(either):
    data = {"speed": 0, "io": {"66": 2**64}, "text": "null °C\n", "none": None, "list": [1.5]}
    put = [
        Reading("é'\\\t", b"\xff\0", "gt06", "position", -1.25, 0.0, -179.5, data, 1772357400.25),
        Reading("m", "007", data={}, received_at=0),
        Reading("m", "", time=0, received_at=1e9),
    ]
    either.write(put)
    assert either.find() == [replace(each, id=id) for id, each in enumerate(put, 1)]


def test_a_payload_is_text_if_it_can_be(either):
    either.write(lines("m", "°C".encode(), "a\0", bytearray(b"\xff"), memoryview(b"x")))
    assert payloads(either.find()) == ["°C", b"a\0", b"\xff", "x"]


def test_what_cannot_be_stored_is_a_bad_record_and_fails_its_whole_batch(either):
    endless = {}
    endless["again"] = endless
    bad = {
        "device": [None, 7, "\ud800"],
        "payload": [None, 21.5, "\ud800"],
        "protocol": [b"gt06"],
        "kind": [1],
        "time": ["noon", math.nan, 1e18, 10**400],
        "latitude": [math.nan, math.inf],
        "longitude": ["0"],
        "received_at": [None, -math.inf],
        "data": [[1], {"a": object()}, {"a": [math.nan]}, {"a": "\ud800"}, {(): 1}, endless],
    }
    bad["data"] += [{"a": [Raw(text)]} for text in (b"{", b'"\xff"', b"1e999", b"1\0")]
    good = Reading("m", b"good", time=1, latitude=1, longitude=1, data={"a": None})
    records = [replace(good, **{name: value}) for name, values in bad.items() for value in values]
    for record in [("m", b"a tuple"), *records]:
        with pytest.raises(BadRecord):
            either.write([good, record, good])
    either.write([good])
    assert payloads(either.find()) == ["good"]


def test_data_may_hold_json_that_is_already_encoded(either):
    either.write([Reading("m", "", data={"a": Raw(b'{"b": [1, null]}'), "c": (2,)})])
    assert [each.data for each in either.find()] == [{"a": {"b": [1, None]}, "c": [2]}]


def nested(depth):
    return '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def test_data_may_be_nested_100_deep_and_no_more(either):
    wide = {"text": '\\"' + "[{" * 200, "lists": [[{}]] * 200}
    good = [Reading("m", "", data=data) for data in (json.loads(nested(100)), wide, None)]
    for depth in 101, 600:
        with pytest.raises(BadRecord, match="nested more than 100 deep"):
            either.write([*good, Reading("m", "", data={"\\": "]]"} | json.loads(nested(depth)))])
    either.write(good)
    assert [each.data for each in either.find()] == [each.data for each in good]


@pytest.mark.parametrize("depth", [101, 5000])
def test_a_row_that_is_nested_too_deeply_is_read_with_its_data_as_text(either, tmp_path, depth):
    either.write(lines("m", "1", "2"))
    statement = f"UPDATE readings SET data = '{nested(depth)}' WHERE id = 1"
    if url := either.settings.get("store"):
        query(url._text, statement)
    else:
        execute(tmp_path / "readings.db", statement)
    deep, plain = either.find()
    assert (deep.data["unparsed"].replace(" ", ""), plain.data) == (nested(depth), None)


def test_a_search_finds_exactly_what_a_filter_of_all_does(either):
    """The clock steps both ways, and the index covers only the first part."""
    chance = random.Random(1)
    devices = ["m-1", "m-2", "m-10", "M-1", "n[1]", "n1", "é%_"]
    put = [
        Reading(
            chance.choice(devices) if n > 5 else "silent",
            str(n),
            kind=chance.choice(["alarm", "position", None]),
            latitude=chance.choice([0, None]),
            longitude=0,
            received_at=n + chance.choice([0] * 30 + [-100, 100]),
        )
        for n in range(200)
    ]
    either.write(put[:150])
    either.index()
    either.write(put[150:])

    globs = [None, *devices, "silent", "nobody", "m-?", "*1", "m-[!1]", "[mn]*", "s*", "x*", "["]
    for glob in globs * 3:
        since, until = (chance.choice([None, chance.randrange(200)]) for _ in range(2))
        kind, needs_position = chance.choice([None, None, "alarm"]), chance.random() < 0.2
        last = chance.choice([None, 0, 1, 10, 1000])
        wanted = [
            each.payload
            for each in put
            if (each.device == glob if glob in devices else fnmatchcase(each.device, glob or "*"))
            and (since is None or each.received_at >= since)
            and (until is None or each.received_at < until)
            and kind in (None, each.kind)
            and not (needs_position and each.latitude is None)
        ]
        asked = {"since": since, "until": until, "kind": kind, "needs_position": needs_position}
        found = payloads(either.find(last, devices=glob, **asked))
        assert found == (wanted if last is None else wanted[::-1][:last][::-1]), (glob, asked, last)


def test_an_exact_id_wins_over_a_glob(either):
    either.write(lines("n1", "glob"))
    assert payloads(either.find(devices="n[1]")) == ["glob"]
    either.write(lines("n[1]", "exact"))
    assert payloads(either.find(devices="n[1]")) == ["exact"]


def test_a_follower_gets_each_new_match_once_even_of_a_new_device(either):
    either.write(lines("m-1", "old"))
    with closing(either.search(Selection("m-*"))) as search:
        assert list(search.unread(0)) == []
        either.write(lines("m-2", *"ab" * 20) + lines("other", "x"))
        either.index()
        assert payloads(search.unread()) == [*"ab" * 20]
        assert list(search.unread()) == []


def test_large_readings_come_in_several_pages(either):
    put = [str(n) * 600_000 for n in range(5)]
    either.write(lines("m", *put))
    assert payloads(either.find(devices="m")) == put


def test_expiry_deletes_the_old_readings_and_no_others(either):
    times = [500 if n in (3, 40) else 0 if n in (90, 119) else n for n in range(120)]
    put = [Reading("m", str(n), received_at=time) for n, time in enumerate(times)]
    either.write(put[:100])
    either.index()
    either.write(put[100:])
    list(either.delete_before(70))
    either.index()
    kept = [each.payload for each in put if each.received_at >= 70]
    assert payloads(either.find()) == payloads(either.find(devices="m")) == kept


def test_a_server_stores_and_expires(serve, either):
    now = time.time()
    either.write([Reading("m", f"{n} days", received_at=now - n * 86400) for n in (401, 399)])
    peer = serve(storing_app(), keep="400d", **either.settings).connect()
    assert peer.ask(b"new") == b"OK"
    assert payloads(either.find(last=1)) == ["new"]
    eventually(lambda: payloads(either.find()) == ["399 days", "new"])
