"""The parts of the console that need no browser."""

import asyncio
import re
import sys
from collections import Counter
from fnmatch import fnmatchcase

import pytest

from bucketwheel.clients.admin import AdminClient
from bucketwheel.clients.console import monitor
from bucketwheel.clients.console.fields import has_lone_point, series_of
from bucketwheel.clients.console.guard import tiles_source
from bucketwheel.clients.console.ring import draw_ring
from bucketwheel.clients.console.search import search_glob
from bucketwheel.server import Reading
from bucketwheel.server.cli.console import console
from bucketwheel.server.cli.remote import Target
from bucketwheel.server.readings.reading import as_json
from support.apps import echo_app


def numbers(payload, **fields):
    series = series_of([as_json(Reading("m", payload, **fields))])
    return {name: points[0][1] for name, points in series.items()}


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        ("t=21.5 v=-3,w=1e3;x=.5&y=+2", {"t": 21.5, "v": -3, "w": 1000, "x": 0.5, "y": 2}),
        ("t=21.5°C rh=40% s=12km/h", {"t": 21.5, "rh": 40, "s": 12}),
        ("ip=10.0.0.7 day=2026-03-01 at=09:30 id=0x1f big=1e999 n=nan", {}),
        (" 21.5 ", {"value": 21.5}),
        (b"\xff\x00", {}),
        ("a=1 b=" + "1" * 5000, {"a": 1}),
    ],
)
def test_numbers_are_found_in_a_line(payload, expected):
    assert numbers(payload) == expected


def test_numbers_are_found_in_data_and_charted_by_the_devices_time():
    data = {"speed": 5, "on": True, "io": {"9": "1.5"}, "name": "x", "huge": 10**400}
    assert numbers("", data=data) == {"speed": 5, "on": 1, "io.9": 1.5}
    readings = [Reading("m", "1", time=20), Reading("m", "2", time=10)]
    assert series_of(map(as_json, readings)) == {"value": [(10, 2), (20, 1)]}


@pytest.mark.parametrize(
    ("typed", "found"),
    [
        (" METER ", ["meter-1", "a-Meter[2]"]),
        ("[2]", ["a-Meter[2]"]),
        ("?", ["why?"]),
        ("m*1", ["meter-1"]),
        ("ß", []),
    ],
)
def test_a_search_is_for_part_of_an_id_in_any_case(typed, found):
    ids = ["meter-1", "a-Meter[2]", "why?", "S"]
    assert [id for id in ids if fnmatchcase(id, search_glob(typed))] == found


def test_the_ring_marks_the_buckets_between_its_indexes():
    ring = draw_ring(4, 7, 9, Counter({1: 3}))
    kinds = re.findall(r'class="(\w+)"', ring)
    assert kinds[:4] == ["holding", "used", "idle", "holding"]
    assert re.findall(r"rotate\((\d+)", ring) == ["315", "135"]
    assert len(draw_ring(2**16, 0, 10**6, Counter())) < 20_000


def test_a_chart_marks_points_that_no_line_reaches():
    for values in [None, 1, None], [0], [1, 2, None, 3]:
        assert has_lone_point(enumerate(values))
    for values in [], [None], [1, 2, None, 3, 4]:
        assert not has_lone_point(enumerate(values))


def test_tiles_allow_only_their_own_host():
    assert tiles_source("https://{s}.t.example/{z}/{x}/{y}.png?k=1") == "https://*.t.example"
    assert tiles_source("http://127.0.0.1:81/{z}/{x}/{y}") == "http://127.0.0.1:81"
    for url in "t.example/{z}/{x}/{y}", "https://t.example/", "https://a; img-src */{z}/{x}/{y}":
        with pytest.raises(ValueError, match="--map-tiles must be"):
            tiles_source(url)


def test_the_history_has_a_gap_while_the_server_is_gone_and_is_bounded(
    serve, tmp_path, monkeypatch
):
    watcher = monitor.Monitor(lambda: AdminClient(tmp_path))

    def sample():
        asyncio.run(watcher.sample())
        return watcher.latest

    assert sample() == {}
    assert "No server is running" in watcher.error
    assert not watcher.allows("command")
    server = serve(echo_app(), data_dir=tmp_path)
    assert (sample(), watcher.error, watcher.allows("admin")) == ({}, None, True)
    server.connect().ask(b"hello")
    server.expect(frames=1)
    assert sample()["frames"] > 0
    assert sample()["frames"] == 0
    monkeypatch.setattr(monitor, "HISTORY_SECONDS", 0)
    sample()
    assert len(watcher.history) == 1


def test_the_command_names_what_stops_it(serve, tmp_path, monkeypatch):
    server = serve(echo_app(), data_dir=tmp_path, admin_port=0)
    (wrong := tmp_path / "wrong.token").write_text("wrong")
    with pytest.raises(SystemExit, match=r"Cannot listen on 127\.0\.0\.1:.*in use"):
        console(port=server.server.port)
    with pytest.raises(SystemExit, match="--map-tiles must be"):
        console(map_tiles="tiles")
    with pytest.raises(SystemExit, match="The token is missing or wrong"):
        console(target=Target(admin=server.server.admin_url, token_file=wrong))
    monkeypatch.setitem(sys.modules, "nicegui", None)
    with pytest.raises(SystemExit, match=r"needs nicegui.*pip install nicegui"):
        console()
