"""A trace shows which thread ran which device, and stays within its bounds."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from bucketwheel.clients.admin import AdminClient, HungUp, Refused
from bucketwheel.fastcore.clock import now_ns
from bucketwheel.fastcore.trace import Recording
from bucketwheel.server.admin import backend, trace_parts
from bucketwheel.server.admin.trace import MOST_TRACES
from bucketwheel.server.cli.remote import Target
from bucketwheel.server.cli.trace import trace as trace_command
from support.admin import AWKWARD_IDS, app_of_any_id
from support.apps import app_with_login, echo
from support.traces import tracing, wait_until_idle, with_frames
from support.waiting import PATIENCE, eventually

KEYS = {"device", "thread", "bucket", "inserted_at", "started_at", "ended_at", "frames"}


def echoing(gate=None):
    app = app_with_login()
    echo(app, gate)
    return app


def ask(harness, peer, times=1):
    """Each frame gets a turn of its own."""
    for _ in range(times):
        assert peer.ask(b"x") == b"x"
        wait_until_idle(harness)


def threads_of_visits(serve, admin, paradigm, **settings):
    """a, b and c each have three frames handled, and then a reconnects and has three more."""
    harness = serve(echoing(), paradigm=paradigm, **settings)
    with tracing(admin, harness) as [trace]:
        for name in "abca":
            ask(harness, harness.log_in(name), 3)
    turns = with_frames(trace)
    assert [turn["device"] for turn in turns] == list("aaabbbcccaaa")
    assert [turn["device"] for turn in trace["turns"]].count(None) == 4  # The logins.
    assert (trace["paradigm"], trace["dropped"]) == (paradigm, 0)
    assert trace.keys() == {"turns", "started_at", "ended_at", "paradigm", "dropped"}
    assert all(turn.keys() == KEYS for turn in turns)
    numbers = {}
    return [numbers.setdefault(turn["thread"], len(numbers)) for turn in turns]


def test_a_pool_shares_its_threads_between_devices(serve, admin):
    assert set(threads_of_visits(serve, admin, "thread-pool", threads=2)) <= {0, 1}


def test_each_connection_has_its_own_thread(serve, admin):
    threads = threads_of_visits(serve, admin, "thread-per-connection")
    assert threads == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_each_object_keeps_its_thread(serve, admin):
    threads = threads_of_visits(serve, admin, "thread-per-object")
    assert threads == [0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 0, 0]


def test_each_request_has_a_new_thread(serve, admin):
    assert threads_of_visits(serve, admin, "thread-per-request") == list(range(12))


def test_threads_differ_where_the_system_reuses_an_ident(serve, admin):
    app, idents = app_with_login(), []
    app.message(lambda device, frame: idents.append(threading.get_ident()) or frame)
    harness = serve(app, paradigm="thread-per-request")
    peer = harness.log_in("a")
    with tracing(admin, harness) as [trace]:
        eventually(lambda: peer.ask(b"x") and len(set(idents)) < len(idents))
    assert len({turn["thread"] for turn in with_frames(trace)}) == len(idents)


@pytest.mark.parametrize("strategy", ["round-robin", "fair"])
def test_buckets_follow_the_tickets_that_status_counts(serve, admin, strategy):
    harness = serve(echoing(), buckets=5, strategy=strategy)
    peer = harness.log_in("a")
    ask(harness, peer)
    first = admin.status()["insertion_index"]
    with tracing(admin, harness) as [trace]:
        ask(harness, peer, 12)
    assert [turn["bucket"] for turn in trace["turns"]] == [(first + n) % 5 for n in range(12)]
    status = admin.status()
    assert status["buckets"] == 5
    assert status["insertion_index"] == status["fetch_index"] == first + 12


def test_a_wait_behind_a_busy_thread_is_timed(serve, admin, gate):
    harness = serve(echoing(gate), threads=1)
    slow, quick = harness.log_in("slow"), harness.log_in("quick")
    with tracing(admin, harness) as [trace]:
        slow.send_lines(b"wait")
        gate.expect()
        quick.send_lines(b"x")
        harness.expect(table_depth=1)
        status = admin.status()
        assert status["insertion_index"] == status["fetch_index"] + 1
        gate.open()
        harness.expect(frames=2)
    first, second = with_frames(trace)
    assert (first["device"], second["device"]) == ("slow", "quick")
    assert first["started_at"] < second["inserted_at"] < first["ended_at"] <= second["started_at"]


@pytest.mark.parametrize("paradigm", ["thread-pool", "thread-per-request"])
def test_a_turn_that_is_stuck_throughout_is_shown(serve, admin, gate, paradigm):
    harness = serve(echoing(gate), paradigm=paradigm)
    harness.log_in("a").send_lines(b"wait")
    gate.expect()
    traces = [admin.trace(seconds=0.01) for _ in range(2)]
    turns = [turn for trace in traces for turn in trace["turns"] if turn["device"]]
    for trace, turn in zip(traces, turns, strict=True):
        assert turn["inserted_at"] == turn["started_at"] < trace["started_at"]
        assert (turn["ended_at"], turn["frames"]) == (trace["ended_at"], 0)
        assert trace["ended_at"] - trace["started_at"] == pytest.approx(0.01, abs=1e-5)
        assert trace["started_at"] == pytest.approx(time.time(), abs=4 * PATIENCE)
    assert turns[0]["thread"] == turns[1]["thread"]


def test_a_turn_that_ends_as_the_recording_closes_is_there_once(serve, gate):
    harness = serve(echoing(gate))
    engine, peer = harness.server.wiring._runtime.engine, harness.log_in("a")
    wait_until_idle(harness)
    recording = Recording(engine.tracer, now_ns() + 10**12, 10)
    peer.send_lines(b"wait")
    gate.expect()
    running = engine.unfinished_turns()
    gate.open()
    assert peer.read_line() == b"wait"
    wait_until_idle(harness)
    recording.close(running)
    ask(harness, peer)  # Too late.
    assert [(row[0], row[-1]) for row in recording.rows(0, 10)] == [("a", 1)]


def test_async_calls_have_a_lane_and_a_stuck_one_is_shown(serve, admin, gate):
    app, waiting = app_with_login(), []

    @app.message
    async def message(device, frame):
        while frame == b"wait" and not gate.is_open:
            waiting.append(None)
            await asyncio.sleep(0.001)
        return frame

    harness = serve(app)
    peer = harness.log_in("a")
    with tracing(admin, harness) as [trace]:
        ask(harness, peer)
    start, call = (turn for turn in trace["turns"] if turn["device"])
    assert (start["frames"], call["frames"], call["thread"]) == (0, 1, "async-hooks")
    assert start["bucket"] == call["bucket"]
    peer.send_lines(b"wait")
    eventually(lambda: waiting)
    trace = admin.trace(seconds=0.01)
    (call,) = (turn for turn in trace["turns"] if turn["thread"] == "async-hooks")
    assert (call["device"], call["ended_at"]) == ("a", trace["ended_at"])


def test_a_pipelines_frames_count_once(serve, admin):
    app = app_with_login()
    app.pipeline(lambda device, frame: frame, lambda device, item: item)
    harness = serve(app, strategy="min-latency")
    peer = harness.log_in("a")
    with tracing(admin, harness) as [trace]:
        ask(harness, peer, 3)
    assert [turn["frames"] for turn in trace["turns"] if turn["device"]] == [0, 1] * 3


def test_a_trace_goes_on_through_a_change_of_paradigm(serve, admin):
    harness = serve(echoing())
    peer = harness.log_in("a")
    with tracing(admin, harness) as [trace]:
        ask(harness, peer)
        admin.change(paradigm="thread-per-request")
        ask(harness, peer, 2)
    assert (trace["paradigm_before"], trace["paradigm"]) == ("thread-pool", "thread-per-request")
    assert len({turn["thread"] for turn in with_frames(trace)}) == 3


def test_a_full_recording_counts_what_it_drops_and_keeps_a_long_turn(
    serve, admin, gate, monkeypatch
):
    monkeypatch.setattr(backend, "MOST_TURNS", 10)
    monkeypatch.setattr(trace_parts, "PAGE_ROWS", 4)
    harness = serve(echoing(gate))
    slow, quick = harness.log_in("slow"), harness.log_in("quick")
    with tracing(admin, harness) as [trace]:
        ask(harness, quick, 9)
        slow.send_lines(b"wait")
        gate.expect()
        time.sleep(0.1)  # That makes it a slow turn.
        gate.open()
        harness.expect(frames=10)
        wait_until_idle(harness)
        ask(harness, quick, 5)
    assert [turn["device"] for turn in trace["turns"]] == ["quick"] * 9 + ["slow"]
    assert trace["dropped"] == 5
    assert trace["complete_until"] > trace["turns"][-1]["started_at"]


def test_traces_run_side_by_side_up_to_a_limit(serve, admin):
    harness = serve(echoing())
    peer = harness.log_in("a")
    with tracing(admin, harness, count=MOST_TRACES) as traces:
        ask(harness, peer, 2)
        with pytest.raises(Refused, match="8 traces are under way") as refusal:
            admin.trace()
    assert refusal.value.status == 429
    assert [len(with_frames(trace)) for trace in traces] == [2] * MOST_TRACES
    assert admin.trace(seconds=0.001)["turns"] == []


def test_short_traces_come_and_go_during_a_long_one(serve, admin):
    harness = serve(echoing(), paradigm="thread-per-connection")
    engine = harness.server.wiring._runtime.engine
    peers = [harness.log_in(name) for name in "abc"]
    with tracing(admin, harness) as [trace], ThreadPoolExecutor() as pool:
        loads = [pool.submit(lambda p: [p.ask(b"x") for _ in range(100)], p) for p in peers]
        while not all(load.done() for load in loads):
            recording = Recording(engine.tracer, now_ns() + 10**6, 50)
            time.sleep(0.001)
            recording.close(engine.unfinished_turns())
            rows = recording.rows(0, len(recording))
            assert len(set(rows)) == len(rows)
    assert sum(turn["frames"] for turn in trace["turns"]) == 300


def test_a_read_token_may_trace_for_a_bounded_time(serve, tmp_path):
    url = serve(echoing()).server.admin_url
    reader = AdminClient(url=url, token=(tmp_path / "read.token").read_text().strip())
    assert reader.trace(seconds=0.001)["turns"] == []
    for seconds in 0, -100, 61, float("nan"), float("inf"):
        with pytest.raises(Refused, match="above 0 and at most 60"):
            reader.trace(seconds=seconds)


def test_a_stop_does_not_wait_for_a_trace(serve, admin):
    harness = serve(echoing())
    with pytest.raises(HungUp), tracing(admin, harness):
        engine = harness.server.wiring._runtime.engine
        harness.close()
    assert engine.has_stopped


def test_the_command_shows_any_id_as_text(serve, gate, tmp_path, capsys):
    harness, target = serve(app_of_any_id(gate)), Target(data_dir=str(tmp_path))
    ids = [*AWKWARD_IDS, "<script>alert(1)</script>"]
    for id in ids:
        harness.log_in(quote(id, errors="surrogatepass")).send_lines(b"wait")
    gate.expect(len(ids))
    trace_command(seconds=0.001, json=True, html=tmp_path / "t.html", target=target)
    assert {turn["device"] for turn in json.loads(capsys.readouterr().out)["turns"]} >= set(ids)
    page = (tmp_path / "t.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page
    with pytest.raises(SystemExit, match=r"Cannot write .*t\.html: No such file"):
        trace_command(seconds=0.001, html=tmp_path / "none" / "t.html", target=target)
    summary = capsys.readouterr().out
    assert "of 9 devices" in summary and summary.count("still running") == 3
    assert all(line.isprintable() for line in summary.split("\n"))
