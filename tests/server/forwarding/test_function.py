import asyncio
import threading

import pytest

from bucketwheel.server import BadRecord, Reading, SettingError
from support.forwarding import (
    by_device,
    caught_up,
    figures,
    fleet,
    set_aside,
    store,
    storing_app,
    until,
)
from support.waiting import eventually


def as_pairs(readings):
    return [(each.device, each.payload) for each in readings]


def test_a_plain_function_gets_readings_with_their_source(forwarding, named, tmp_path):
    got = []
    server = forwarding(named(got.extend))
    assert server.connect().ask(b"meter-1 21.5") == b"OK"
    (reading,) = eventually(lambda: got)
    assert isinstance(reading, Reading)
    assert (reading.id, reading.device, reading.payload) == (1, "meter-1", "21.5")
    assert len(reading.source) == 16


@pytest.mark.usefixtures("patient_stop")
def test_an_async_one_runs_on_the_apps_loop_within_the_lifespan(serve, named, tmp_path):
    app, events = storing_app(), []

    @app.lifespan
    async def lifespan():
        events.append(("open", asyncio.get_running_loop()))
        await app.readings.put_async(Reading("a", "1"))
        yield
        events.append(("close", asyncio.get_running_loop()))

    async def send(readings):
        await asyncio.sleep(0)
        events.append((readings[0].payload, asyncio.get_running_loop()))

    assert serve(app, data_dir=tmp_path, forward=[named(send)]).server.stop()
    assert [name for name, _ in events] == ["open", "1", "close"]
    assert len({loop for _, loop in events}) == 1


def test_changing_its_readings_does_not_move_the_position(forwarding, named, tmp_path):
    def spoil(readings):
        readings.pop().id = 1000

    forwarding(named(spoil))
    store(tmp_path, *fleet(3))
    assert caught_up(tmp_path)["position"] == 3


@pytest.mark.parametrize("error", [ValueError, BadRecord, SystemExit])
def test_a_reading_that_it_keeps_failing_on_is_set_aside(forwarding, named, tmp_path, error):
    got = []

    def send(readings):
        if ("meter-2", "37") in as_pairs(readings):
            raise error("not \ud800 that")
        got.extend(as_pairs(readings))

    forwarding(named(send))
    store(tmp_path, *fleet(100))
    caught_up(tmp_path)
    assert by_device(got) == by_device(each for each in fleet(100) if each[1] != "37")
    ((payload, cause),) = set_aside(tmp_path)
    assert payload == "37" and cause.endswith(rf"{error.__name__}: not \ud800 that")


def test_the_position_never_passes_a_reading_that_has_not_settled(forwarding, named, tmp_path):
    got, is_mended = [], threading.Event()

    def send(readings):
        if ("a", "2") in as_pairs(readings) and not is_mended.is_set():
            raise ValueError("not yet")
        got.extend(each.payload for each in readings)

    server = forwarding(named(send))
    store(tmp_path, ("a", "1"), ("a", "2"), ("a", "3"), ("b", "4"))
    eventually(lambda: "4" in got)
    assert server.server.stop()
    assert (figures(tmp_path)[0]["position"], got) == (1, ["1", "4"])
    is_mended.set()
    forwarding(named(send))
    caught_up(tmp_path)
    assert got == ["1", "4", "2", "3", "4"]


def test_with_nobody_to_compare_with_it_waits_until_it_is_skipped(forwarding, named, tmp_path):
    got = []
    server = forwarding(named(lambda readings: got.extend([int(x.payload) for x in readings])))
    store(tmp_path, ("a", "one"), ("a", "2"))
    waiting = until(tmp_path, lambda target: target["suspects"])
    assert waiting["suspects"] == [{"id": 1, "device": "a"}] and "ValueError" in waiting["error"]
    assert (waiting["backlog"], got) == (2, [])
    assert server.server._sinks.skip() == 1
    done = until(tmp_path, lambda x: not (x["backlog"] or x["suspects"] or x["error"]))
    assert (done["set_aside"], got) == (1, [2])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no_such_module:send", "there is no module no_such_module"),
        ("json.py:dumps", "Leave out the .py"),
        ("json:dummps", "Did you mean dumps"),
        ("sys:path", "sys has no function path"),
        ("ast:walk", "has a yield"),
    ],
)
def test_a_wrong_name_stops_the_start(forwarding, name, cause):
    with pytest.raises(SettingError, match=cause):
        forwarding(name)
