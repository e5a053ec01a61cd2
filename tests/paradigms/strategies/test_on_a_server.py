"""Each strategy's order shows on a real server, wherever devices share one thread."""

import re
import time
from pathlib import Path

import pytest

from bucketwheel.paradigms.strategies import RankedStrategy
from bucketwheel.server import Accept, App, Server, Stage
from bucketwheel.server.errors import SettingError
from support.apps import echo_app, note_errors
from support.peer import numbered
from support.waiting import eventually

ROOT = Path(__file__).parents[3]


@pytest.fixture(params=["thread-pool", "thread-per-request", "thread-per-object"])
def server_settings(request):
    return {"paradigm": request.param, "threads": 1, "max_wait": 0, "ageing": 0}


@pytest.fixture
def race(serve, gate):
    """race(strategy, [(id, frames), ...]) queues those behind a held turn, then lets them run.

    It returns the (id, stage) of each call. Each keyword gives that id's options for Accept.
    """

    def race(strategy, arrivals, stages=None, warm_up=(), **terms):
        app, calls = App(), []

        @app.login
        def login(connection, frame):
            return Accept(frame.decode(), reply=b"OK", **terms.get(frame.decode(), {}))

        def noted(number, function):
            def call(device, item):
                if device.id != "plug":
                    calls.append((device.id, number))
                elif number == len(stages or [None]) - 1 and item in (b"wait", [b"wait"]):
                    gate.wait()
                return function(item)

            return call

        if stages:
            app.pipeline(*[Stage(noted(n, each), batch) for n, (each, batch) in enumerate(stages)])
        else:
            app.message(noted(0, bytes))
        server = serve(app, strategy=strategy)
        plug, peers = server.log_in("plug"), {id: server.log_in(id) for id in dict(arrivals)}
        plug.send_lines(*warm_up)
        server.expect(frames=len(warm_up), buffered_bytes=0)
        plug.send_lines(b"wait")
        gate.expect()
        # The reader takes these one by one, so the last shows that the others are in place.
        for peer, frames in [*[(peers[id], frames) for id, frames in arrivals], (plug, 1)]:
            before = server.statistics().buffered_bytes
            peer.send_lines(*numbered(frames))
            eventually(lambda before=before: server.statistics().buffered_bytes > before)
        assert plug.hears_nothing()
        gate.open()
        server.expect(frames=len(warm_up) + 2 + sum(frames for _, frames in arrivals))
        return calls

    return race


def firsts(calls):
    """The devices, in the order of their first calls."""
    return "".join(dict(calls))


def one_each(ids):
    return [(id, 1) for id in ids]


def test_round_robin(race):
    assert firsts(race("round-robin", one_each("abc"), c={"priority": 9})) == "abc"


def test_fair(race):
    groups = {id: {"group": id.isupper()} for id in "abcdXY"}
    order = firsts(race("fair", one_each("abcdXY"), **groups))
    assert order in ("aXbYcd", "XaYbcd")


def test_priority(race):
    order = firsts(race("priority", one_each("abc"), b={"priority": -1}, c={"priority": 2}))
    assert order == "cab"


def test_deadline(race):
    order = firsts(race("deadline", one_each("abc"), b={"deadline": 900}, c={"deadline": 60}))
    assert order == "cba"


def test_biggest_queue_sees_frames_that_arrive_while_a_device_waits(race):
    assert firsts(race("biggest-queue", [("a", 2), ("b", 1), ("c", 4), ("b", 5)])) == "bca"


def test_min_latency_does_not_wait_for_a_batch(race):
    calls = race("min-latency", [("a", 3)], stages=[(bytes, None), (list, 10)])
    assert [stage for _, stage in calls] == [0, 1, 0, 1, 0, 1]


def test_min_cost_goes_stage_by_stage(race):
    calls = race("min-cost", [("a", 100)], stages=[(bytes, None), (bytes, None), (list, 500)])
    assert [stage for _, stage in calls] == [0] * 100 + [1] * 100 + [2]


def test_chain_runs_a_quick_filter_before_a_slow_store(race):
    # The held turn is what makes the last stage measure as slow.
    stages = [(lambda item: None if item == b"drop" else item, None), (bytes, None)]
    calls = race("chain", [("a", 3)], stages=stages, warm_up=[b"drop"] * 20)
    assert [stage for _, stage in calls] == [0, 0, 0, 1, 1, 1]


def test_the_strategy_in_the_docs_loads_by_name(race, tmp_path, monkeypatch):
    page = (ROOT / "docs/strategies.md").read_text()
    (tmp_path / "shortest.py").write_text(re.search(r"Your own.*?python\n(.*?)```", page, re.S)[1])
    monkeypatch.syspath_prepend(tmp_path)
    assert firsts(race("shortest:ShortestQueue", [("a", 5), ("b", 3), ("c", 1)])) == "cba"


@pytest.mark.parametrize("fault", ["add", "pick", "grew", "picks-a-stranger"])
def test_a_strategy_that_fails_gives_way_to_round_robin(serve, caplog, fault):
    def fail(*_):
        raise SystemExit("a fault in the strategy")

    methods = {"pick": lambda *_: object()} if fault == "picks-a-stranger" else {fault: fail}
    faulty = type("Faulty", (RankedStrategy,), {"rank": lambda *_: 0, **methods})
    app = App()
    app.message(lambda device, frame: time.sleep(0.001) or frame)
    server = serve(app, strategy=faulty)
    peers = [server.connect() for _ in range(3)]

    def exchange():
        for frame in numbered(5):
            for peer in peers:
                peer.send_lines(frame)
            time.sleep(0.001)
        assert [peer.read_lines(5) for peer in peers] == [numbered(5)] * 3
        return "turns go by round robin" in caplog.text

    eventually(exchange)
    exchange()


def test_a_strategy_that_cannot_be_made_is_refused_at_the_start():
    class Unmakeable(RankedStrategy):
        def __init__(self): ...
        def rank(self, waiting, now): ...

    with pytest.raises(SettingError, match="Unmakeable could not be made"):
        Server(echo_app(), strategy=Unmakeable, port=0).start()


def test_a_handler_sets_the_terms_and_misses_are_counted(serve):
    app = App()

    @app.message
    def message(device, frame):
        device.deadline = float(frame)
        return frame

    server = serve(app, strategy="deadline")
    peer = server.connect()
    for seconds in (b"600", b"0", b"inf", b"0"):
        peer.ask(seconds)
    assert server.statistics().deadline_misses == 2


@pytest.mark.parametrize(
    ("term", "value"), [("group", []), ("priority", float("nan")), ("deadline", -1)]
)
def test_a_bad_term_fails_where_it_is_given(serve, term, value):
    with pytest.raises(ValueError, match=f"a {term} must be"):
        Accept("meter", **{term: value})
    app = App()
    app.message(lambda device, frame: setattr(device, term, value))
    errors = note_errors(app)
    assert serve(app, strategy="fair").connect().ask(b"x") == b"ERR"
    assert f"a {term} must be" in str(errors[0][1])
