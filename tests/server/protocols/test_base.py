"""What all the built-in protocols share, shown on an app whose frames are lines."""

import math
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from bucketwheel.server import BadRecord, Lines, Reading, Settings, StartupError
from bucketwheel.server.protocols import admission, fields
from bucketwheel.server.protocols.admission import Admission, AllowList
from bucketwheel.server.protocols.base import ProtocolApp
from support.harness import PARADIGMS
from support.waiting import eventually


def line_app(admit=None, on_reading=None):
    """The first line is an id. Each word of a later line is a reading."""
    app = ProtocolApp("words", Lines(), admit, on_reading)
    app.handled = []

    @app.login
    def login(connection, frame):
        return app.decide(connection, frame.decode(), b"yes", b"no")

    @app.message
    def message(device, frame):
        app.handled.append(frame)
        app.store_once(device, frame, [Reading(device.id, word) for word in frame.split()])
        return b"ok"

    return app


def payloads(server):
    return [each.payload for each in server.readings()]


@contextmanager
def store_held_up(server):
    with closing(sqlite3.connect(server.data_dir / "readings.db")) as database:
        database.execute("BEGIN IMMEDIATE")
        yield


def spoil_first(count):
    """An on_reading that makes the store refuse so many readings."""
    times = iter([math.nan] * count)

    def on_reading(device, reading):
        reading.time = next(times, None)

    return on_reading


@pytest.fixture
def allowed(tmp_path, monkeypatch):
    monkeypatch.setattr(admission, "RECHECK_SECONDS", 0)
    return tmp_path / "devices.txt"


def test_the_list_is_read_as_people_save_it(allowed):
    allowed.write_bytes("\ufeffVan-1\r\n\r\n# van-2\r\n  VAN-3 \t# the new one\r\nvan-4".encode())
    ids = ["van-1", "VAN-1", "van-2", "van-3", "van-4", "van", "", "# van-2"]
    assert [id for id in ids if id in AllowList(allowed)] == ["van-1", "VAN-1", "van-3", "van-4"]


def test_a_change_to_the_list_holds_for_the_next_login(gateway, allowed, caplog):
    allowed.write_text("a\n")
    server = gateway(line_app(), allow_devices=allowed)
    assert server.converse(b"a\n1\n") == b"yes\nok\n"
    assert server.converse(b"bb\n2\n") == b"no\n"
    assert "'bb' is not in --allow-devices" in caplog.text
    allowed.write_text("bb\n")
    assert server.converse(b"a\n3\n") == b"no\n"
    assert server.converse(b"bb\n4\n") == b"yes\nok\n"
    assert payloads(server) == [b"1", b"4"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (Path.unlink, "No such file"),
        (lambda path: path.write_text("b", encoding="utf-16"), "it is not saved as UTF-8"),
    ],
)
def test_a_list_that_cannot_be_read_stops_a_start_but_no_running_server(
    allowed, caplog, spoil, cause
):
    allowed.write_text("a")
    ids = AllowList(allowed)
    spoil(allowed)
    assert "a" in ids
    assert "b" not in ids
    assert cause in caplog.text
    with pytest.raises(StartupError, match=f"devices.txt: {cause}"):
        AllowList(allowed)


def test_an_id_must_pass_both_the_list_and_admit(gateway, allowed):
    allowed.write_text("a\nb\n")
    server = gateway(line_app(admit=lambda id: id in ("b", "c")), allow_devices=allowed)
    assert [server.converse(id) for id in (b"a\n", b"b\n", b"c\n")] == [b"no\n", b"yes\n", b"no\n"]


def test_identify_refuses_one_device_and_keeps_the_connection(gateway):
    app = ProtocolApp("names", Lines(), lambda id: id == "a", None)
    app.identify(lambda connection, frame: app.admitted(frame.decode()))
    app.message(lambda device, frame: frame)
    server = gateway(app)
    assert server.converse(b"b\na\n") == b"a\n"
    server.expect(discarded_frames=1, errors=0)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_beyond_loopback_it_starts_only_with_a_guard(allowed, host):
    set_up, hosts = line_app().hooks.setup, ["127.0.0.1", host]  # Nothing is bound.
    with pytest.raises(StartupError, match=f"On {host}, anyone .* --allow-devices FILE"):
        set_up(Settings(), hosts)
    allowed.touch()
    set_up(Settings(), ["127.0.0.1", "::1"])
    set_up(Settings(allow_devices=allowed), hosts)
    set_up(Settings(allow_anonymous=True), hosts)
    Admission("words", str.isdigit).set_up(Settings(), hosts)


def test_on_reading_sees_each_reading_once_and_may_change_it(gateway):
    seen = []

    def on_reading(device, reading):
        seen.append(reading.payload)
        reading.data = {"owner": device.id.upper()}

    server = gateway(line_app(on_reading=on_reading))
    server.converse(b"a\n1 2\n1 2\n")
    assert seen == [b"1", b"2"]
    assert [each.data for each in server.readings()] == [{"owner": "A"}] * 2


def test_if_on_reading_raises_nothing_of_the_frame_is_stored_or_acknowledged(gateway):
    failures = [b"2"]

    def on_reading(device, reading):
        if reading.payload in failures:
            raise ValueError(failures.pop())

    server = gateway(line_app(on_reading=on_reading))
    assert server.converse(b"a\n1 2\n") == b"yes\n"
    assert payloads(server) == []
    assert server.converse(b"a\n1 2\n") == b"yes\nok\n"
    assert payloads(server) == [b"1", b"2"]


@pytest.mark.parametrize("paradigm", PARADIGMS)
def test_only_a_repeat_of_the_same_devices_last_frame_is_dropped(gateway, paradigm):
    server = gateway(line_app(), paradigm=paradigm)
    assert server.converse(b"a\n1\n2\n1\n") == b"yes\n" + b"ok\n" * 3
    assert server.converse(b"a\n \n1\n") == b"yes\nok\nok\n"  # A heartbeat comes between.
    assert server.converse(b"b\n1\n") == b"yes\nok\n"
    assert payloads(server) == [b"1", b"2", b"1", b"1"]


def test_a_frame_that_the_store_refused_does_not_count_as_written(gateway):
    server = gateway(line_app(on_reading=spoil_first(1)))
    assert server.converse(b"a\n1\n") == b"yes\n"
    assert server.converse(b"a\n1\n") == b"yes\nok\n"
    assert payloads(server) == [b"1"]


def test_nor_does_one_whose_record_for_another_sink_was_refused(gateway):
    app = line_app(on_reading=lambda device, reading: billing.put(reading.payload))
    refusals, billed = [BadRecord("no such customer")], []

    @app.sink
    def billing(rows):
        if refusals:
            raise refusals.pop()
        billed.extend(rows)

    server = gateway(app)
    assert server.converse(b"a\n1\n") == b"yes\n"
    assert server.converse(b"a\n1\n1\n") == b"yes\nok\nok\n"
    assert billed == [b"1"]


@pytest.mark.parametrize("refusals", [0, 1])
def test_a_repeat_waits_for_the_first_write_and_is_stored_if_that_fails(gateway, refusals):
    app = line_app(on_reading=spoil_first(refusals))
    server = gateway(app)
    with store_held_up(server):
        for times in 1, 2:
            peer = server.connect()
            assert peer.ask(b"a") == b"yes"
            peer.send(b"1\n")
            eventually(lambda times=times: len(app.handled) >= times)
        assert peer.hears_nothing()
    assert peer.read_line() == b"ok"
    assert payloads(server) == [b"1"]


@pytest.mark.parametrize(
    ("latitude", "longitude", "has_fix"),
    [(1, 2, False), (0, 0, True), (91, 2, True), (1, -181, True)],
)
def test_only_a_real_fix_has_coordinates(latitude, longitude, has_fix):
    reading = fields.position("a", b"", "words", None, latitude, longitude, has_fix, {})
    assert (reading.latitude, reading.longitude) == (None, None)
    assert reading.data == {"latitude": latitude, "longitude": longitude}


def test_an_id_may_hold_a_hash_and_an_empty_list_is_named(allowed, caplog):
    allowed.write_text("WARD#2|LAB  # the old name\n")
    assert "WARD#2|LAB" in AllowList(allowed) and not caplog.text
    allowed.write_text("# none yet\n")
    assert "van" not in AllowList(allowed) and "lists no id" in caplog.text
