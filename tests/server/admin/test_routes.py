"""What the admin API shows and does."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from bucketwheel.clients.admin import Refused
from bucketwheel.clients.trends import percentiles
from bucketwheel.server import App, Reply
from bucketwheel.server.admin import devices
from support.admin import AWKWARD_IDS, app_of_any_id, fetch
from support.apps import echo, echo_app, note_disconnects, note_errors
from support.peer import numbered
from support.waiting import eventually


def scrape(server):
    families = text_string_to_metric_families(fetch(server, "/metrics")[1])
    return {
        ":".join([sample.name.removeprefix("bucketwheel_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def gateway():
    app = App()
    app.identify(lambda connection, frame: frame.decode())
    echo(app)
    return app


def test_status_and_metrics_count_what_happened(serve, admin):
    app = app_of_any_id()
    note_errors(app)
    harness = serve(app, threads=5)
    peer = harness.log_in("meter-1")
    assert [peer.ask(frame) for frame in (b"a", b"b", b"fail")] == [b"a", b"b", b"ERR"]
    harness.log_in("meter-2").reset()
    harness.expect(connections=1, frames=3)
    eventually(lambda: admin.status()["handler_calls"] >= 3)

    wanted = {"threads": 5, "connections": 1, "devices": 2, "frames": 3, "errors": 1}
    seen = admin.status()
    assert {name: seen[name] for name in wanted} == wanted
    assert (seen["paradigm"], seen["strategy"]) == ("thread-pool", "round-robin")
    for name in "uptime", "cpu", "handler", "waiting":
        assert seen[f"{name}_seconds"] > 0

    metrics = scrape(harness.server)
    assert (metrics["frames_total"], metrics["errors_total"], metrics["devices"]) == (3, 1, 2)
    assert (metrics["closes_total:reset"], metrics["closes_total:eof"]) == (1, 0)
    buckets = [value for key, value in metrics.items() if "handler_time_seconds_bucket" in key]
    assert buckets == sorted(buckets)
    assert buckets[-2] == buckets[-1] == metrics["handler_time_seconds_count"] == 3
    assert "meter" not in str(metrics)


def test_metrics_show_a_sink_through_an_outage(serve):
    app, is_up = App(), threading.Event()

    @app.sink
    def store(rows):
        if not is_up.is_set():
            raise ConnectionError("down")

    app.message(lambda device, frame: store.put(frame) or frame)
    harness = serve(app)
    peer = harness.connect()
    peer.send_lines(b"a")
    eventually(lambda: scrape(harness.server)["sink_failures_total:store"])
    metrics = scrape(harness.server)
    assert (metrics["sink_backlog:store"], metrics["sink_records_total:store"]) == (1, 0)
    assert metrics["sink_lag_seconds:store"] > 0

    is_up.set()
    assert peer.read_line() == b"a"
    eventually(lambda: scrape(harness.server)["sink_records_total:store"] == 1)
    metrics = scrape(harness.server)
    assert (metrics["sink_backlog:store"], metrics["sink_batch_size:store"]) == (0, 1)


def test_stages_of_the_same_name_stay_apart(serve, admin):
    app = App()
    app.pipeline(lambda _, item: item if item == b"keep" else Reply(b"no"), lambda _, item: item)
    harness = serve(app)
    peer = harness.connect()
    assert (peer.ask(b"keep"), peer.ask(b"drop")) == (b"keep", b"no")
    eventually(lambda: [stage["items"] for stage in admin.status()["stages"]] == [2, 1])
    metrics = scrape(harness.server)
    assert [value for key, value in metrics.items() if "stage_items_total" in key] == [2, 1]


def test_percentiles_are_placed_within_their_bucket():
    found = percentiles([0, 80, 0, 20], [1, 2, 4, 8])
    assert found == pytest.approx({"p50": 1.625, "p90": 6, "p99": 7.8, "p999": 7.98})
    assert set(percentiles([0, 0], [1, 2]).values()) == {None}


def test_a_stuck_handler_is_named(serve, admin, gate, monkeypatch):
    monkeypatch.setattr("bucketwheel.server.admin.status.STUCK_SECONDS", 0.001)
    serve(app_of_any_id(gate), threads=4).log_in("slow").send_lines(b"wait")
    gate.expect()
    (stuck,) = eventually(lambda: admin.status()["stuck"])
    assert stuck["device"] == "slow"
    assert stuck["where"].endswith(" in wait")
    assert "gate.wait()" in stuck["stack"]
    assert admin.status()["utilisation"] == 0.25


def test_any_id_can_be_listed_found_and_disconnected(serve, admin):
    app = app_of_any_id()
    disconnects = note_disconnects(app)
    harness = serve(app)
    ids = [*AWKWARD_IDS, "nul\0", "\ud800"]
    peers = {id: harness.log_in(quote(id, errors="surrogatepass")) for id in ids}
    assert [device["id"] for device in admin.devices()] == ids
    for id, peer in peers.items():
        assert admin.device(id)["peer"] == "{}:{}".format(*peer.address)
        assert admin.disconnect(id) == {"id": id, "connections": 1, "other_devices": 0}
        assert peer.read_to_end() == b""
        peer.close()
        eventually(lambda id=id: (id, "disconnected") in disconnects)
        assert not admin.device(id)["online"]
        with pytest.raises(Refused, match="offline already"):
            admin.disconnect(id)
        with pytest.raises(Refused, match=r"No device .* is known"):
            admin.device(f"{id}?")


def test_disconnect_answers_what_had_arrived(serve, admin, gate):
    peer = serve(app_of_any_id(gate)).log_in("meter")
    peer.send_lines(b"wait", b"last")
    gate.expect()
    admin.disconnect("meter")
    gate.open()
    assert peer.read_to_end() == b"wait\nlast\n"


def test_a_long_list_comes_whole_and_a_shared_socket_is_mentioned(serve, admin):
    count = 2 * devices.DESCRIBED + 1
    peer = serve(gateway()).connect()
    assert admin.devices() == []
    peer.send_lines(*numbered(count))
    peer.read_lines(count)
    assert [device["id"].encode() for device in admin.devices()] == numbered(count)
    assert admin.disconnect("7")["other_devices"] == count - 1


def test_the_busiest_are_those_busy_now(serve, monkeypatch):
    harness = serve(gateway())
    peer = harness.connect()
    registry = harness.server._engine.registry

    def send(id, count):
        peer.send_lines(*[id.encode()] * count)
        peer.read_lines(count)
        eventually(lambda: registry.find(id).frames == count and not registry.find(id).waiting)

    async def watch():
        watching = asyncio.create_task(devices.busiest(registry, 0.001, 2))
        await asyncio.sleep(0)  # It has counted the one device that there is.
        for id, count in ("few", 1), ("most", 5), ("some", 3):
            send(id, count)
        return await watching

    monkeypatch.setattr(devices, "COUNTED", 2)
    send("earlier", 50)
    first, second = asyncio.run(watch())
    assert (first["id"], second["id"]) == ("most", "some")
    assert first["rate"] / second["rate"] == pytest.approx(5 / 3)


def test_a_change_keeps_connections_and_null_is_the_default(serve, admin):
    peer = serve(echo_app(), threads=3).connect()
    assert admin.change(paradigm="thread-per-object", max_wait="20ms")["threads"] == 3
    now = admin.change(threads=None, max_wait=None)
    assert (now["paradigm"], now["threads"], now["max_wait"]) == ("thread-per-object", 1000, 5)
    assert peer.ask(b"still here") == b"still here"


@pytest.mark.parametrize(
    ("method", "path", "body", "code", "words"),
    [
        ("PATCH", "/settings", '{"strategy": "fair", "threads": 0}', 400, "whole number"),
        ("PATCH", "/settings", '{"paradigm": "thread-pol"}', 400, "Did you mean thread-pool"),
        ("PATCH", "/settings", '{"port": null}', 400, "cannot be set on a running"),
        ("PATCH", "/settings", '{"\\ud800": 1}', 400, "cannot be set on a running"),
        ("PATCH", "/settings", '{"strategy": "leaves_on_import:X"}', 500, "SystemExit"),
        ("PATCH", "/settings", "[1]", 400, "JSON object"),
        ("PATCH", "/settings", "threads=1", 400, "JSON object"),
        ("GET", "/device?id=%ff", None, 400, "UTF-8"),
        ("GET", "/device", None, 400, "Name one"),
        ("GET", "/busiest?seconds=nan", None, 400, "seconds must be"),
        ("GET", "/disconnect?id=x", None, 405, "Not Allowed"),
    ],
)
def test_a_bad_request_says_why_and_changes_nothing(
    serve, admin, tmp_path, monkeypatch, method, path, body, code, words
):
    (tmp_path / "leaves_on_import.py").write_text("raise SystemExit(3)")
    monkeypatch.syspath_prepend(tmp_path)
    answer, text = fetch(serve(echo_app()).server, path, method=method, body=body)
    assert answer == code
    assert words in json.loads(text)["error"]
    assert (admin.status()["strategy"], admin.status()["threads"]) == ("round-robin", 64)


def test_it_answers_during_a_switch(serve, admin, gate):
    harness = serve(echo_app(gate))
    harness.connect().send_lines(b"wait")
    gate.expect()
    with ThreadPoolExecutor() as pool:
        switch = pool.submit(admin.change, paradigm="thread-per-request")
        eventually(lambda: admin.status()["state"] == "switching")
        assert fetch(harness.server, "/healthz") == (200, "ok\n")
        gate.open()
        assert switch.result()["paradigm"] == "thread-per-request"


def test_it_answers_during_the_drain(serve, admin, gate):
    harness = serve(echo_app(gate))
    harness.connect().send_lines(b"wait")
    gate.expect()
    harness.request_stop()
    assert admin.status()["state"] == "draining"
    assert fetch(harness.server, "/healthz") == (503, "draining\n")
    with pytest.raises(Refused, match="stopping"):
        admin.change(threads=100)
    gate.open()
    assert harness.wait()
