"""bucketwheel forward, and forwarding in status and /metrics."""

import json
import signal
import subprocess
import sys

import pytest

from bucketwheel.__main__ import command_line
from bucketwheel.clients.admin import AdminClient
from bucketwheel.server import Reading
from support.forwarding import caught_up, figures, fleet, pairs, store, until
from support.waiting import eventually


@pytest.fixture
def bucketwheel(tmp_path, capsys, monkeypatch):
    """Run a command in this process. Returns what it printed, or its error."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*words):
        try:
            command_line()([*map(str, words), f"--data-dir={tmp_path}"], exit_on_error=False)
        except SystemExit as ending:
            return ending.code or capsys.readouterr().out

    return run


@pytest.mark.slow
def test_it_shows_positions_errors_and_set_aside_readings(
    forwarding, endpoint, tmp_path, bucketwheel
):
    def answer(request):
        devices = {each["device"] for each in request.readings}
        return 422 if "\x1b[2J" in devices else 503 if devices == {"late"} else 200

    endpoint.answer = answer
    server = forwarding(endpoint.url)
    store(tmp_path, ("a", "1"), *(("\x1b[2J", str(number)) for number in range(105)))
    caught_up(tmp_path)
    store(tmp_path, Reading("late", "x", received_at=1.0))
    until(tmp_path, lambda target: "503" in (target["error"] or ""))
    status = bucketwheel("status")
    assert f"Forward       {endpoint.url}: 1 behind, lag " in status
    assert ", 105 set aside, failing: HTTP 503 Service Unavailable\n" in status
    assert server.server.stop()

    shown = bucketwheel("forward")
    target, position, backlog, *_, count, state = shown.splitlines()[1].split()
    assert (target, position, backlog, count, state) == (endpoint.url, "106", "1", "105", "failing")
    assert "ago: HTTP 503" in shown and r"Set aside 2 of \x1b[2J: HTTP 422" in shown
    assert "And 95 more" in shown
    (only,) = json.loads(bucketwheel("forward", "--json"))
    assert only["lag"] > 10**9 and (only["position"], only["backlog"]) == (106, 1)
    kept = list(map(json.loads, bucketwheel("forward", "set-aside", endpoint.url).splitlines()))
    assert [(x["id"], x["error"][:8]) for x in kept] == [(id, "HTTP 422") for id in range(2, 107)]

    assert "Dropped 105 set-aside" in bucketwheel("forward", "drop", endpoint.url, "--set-aside")
    assert [(x["set_aside"], x["backlog"]) for x in figures(tmp_path)] == [(0, 1)]


@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.parametrize(
    ("how", "again"), [("--start", [1, 2, 3]), ("--id=3", [3]), ("--since=2020-01-01", [2, 3])]
)
def test_rewind(forwarding, endpoint, tmp_path, bucketwheel, is_running, how, again):
    server = forwarding(endpoint.url)
    store(tmp_path, Reading("a", "old", received_at=1.0), *fleet(2))
    caught_up(tmp_path)
    assert is_running or server.server.stop()
    said = bucketwheel("forward", "rewind", endpoint.url.replace("//", "//me:hunter2@"), how)
    assert said.startswith(f"Rewound {endpoint.url} to {again[0] - 1}, with {len(again)} reading")
    assert is_running or forwarding(endpoint.url)
    caught_up(tmp_path)
    assert [each["id"] for each in endpoint.readings] == [1, 2, 3, *again]


def test_drop_stops_a_running_target_and_lets_it_be_left_out(
    forwarding, endpoint, tmp_path, bucketwheel
):
    endpoint.answer = lambda _: 503
    server = forwarding(endpoint.url)
    store(tmp_path, *fleet(3))
    eventually(lambda: endpoint.requests)
    assert "had yet to get 3 readings" in bucketwheel("forward", "drop", endpoint.url)
    eventually(lambda: not server.server._runtime.forwarding._forwarders)
    assert AdminClient(tmp_path).status()["forward"] == []
    assert server.server.stop()
    assert forwarding().server.stop()

    endpoint.answer = lambda _: 200
    forwarding(endpoint.url)
    store(tmp_path, ("a", "new"))
    caught_up(tmp_path)
    assert pairs(endpoint.readings) == [("a", "new")]


def test_rename_keeps_the_position_and_what_was_set_aside(
    forwarding, endpoint, tmp_path, bucketwheel
):
    endpoint.answer = lambda request: 422 if ("a", "bad") in pairs(request.readings) else 200
    server = forwarding(endpoint.url)
    store(tmp_path, ("a", "sent"), ("a", "bad"))
    caught_up(tmp_path)
    assert server.server.stop()
    store(tmp_path, ("a", "waiting"))

    new = f"{endpoint.url}/v2"
    said = bucketwheel("forward", "rename", endpoint.url, new.replace("//", "//me:hunter2@"))
    assert said.startswith(f"Renamed {endpoint.url} to {new}, with 1 reading to send.")
    forwarding(new)
    assert caught_up(tmp_path)["set_aside"] == 1
    assert json.loads(bucketwheel("forward", "set-aside", new))["payload"] == "bad"
    assert pairs(endpoint.readings) == [("a", "sent"), ("a", "waiting")]
    assert endpoint.requests[-1].path == "/in/v2"


def test_mistakes_change_nothing(forwarding, endpoint, tmp_path, bucketwheel):
    assert "Nothing has been forwarded" in bucketwheel("forward")
    url = endpoint.url
    assert forwarding(url).server.stop()
    store(tmp_path, Reading("a", "1", received_at=1.0), Reading("a", "2", received_at=1.0))
    for words, cause in [
        (["drop", "http://me:hunter2@127.0.0.1/other"], f"These are saved: {url}"),
        (["rename", "json:dumps", "json:loads"], f"These are saved: {url}"),
        (["rename", url, "me:hunter2@127.0.0.1"], "NEW must be module:function, or a URL"),
        (["rename", url, f"{url}?token=hunter2"], "is saved already"),
        (["rewind", url], "Say how far"),
        (["rewind", url, "--start", "--id=1"], "Say how far"),
        (["rewind", url, "--id=0"], "1 or more"),
        (["rewind", url, "--id=2"], "would skip readings"),
        (["rewind", url, f"--id={10**30}"], "would skip readings"),
        (["rewind", url, "--since=1h"], "No stored reading"),
        (["rewind", url, "--since=soon"], "--since must be"),
    ]:
        said = bucketwheel("forward", *words)
        assert cause in said and "hunter2" not in said
    assert [(each["position"], each["backlog"]) for each in figures(tmp_path)] == [(0, 2)]


def test_a_server_without_targets_imports_none_of_their_libraries(tmp_path):
    program = """
import sys
from bucketwheel.server import Server
from bucketwheel.server.collector import collector
with Server(collector("."), port=0):
    print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert "bucketwheel.server.readings.service" in modules.split()
    assert not {"paho", "confluent_kafka", "psycopg", "aiohttp"} & set(modules.split())
    assert not list(tmp_path.glob("forward*"))
