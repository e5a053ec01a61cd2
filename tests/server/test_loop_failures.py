"""Whatever is raised on the server's loop, no handler replies once the lifespan has ended."""

import sys

import pytest

from bucketwheel.server import Server
from bucketwheel.server.acceptor import Acceptor
from bucketwheel.server.engine import Engine
from bucketwheel.server.executor import Executor
from bucketwheel.server.jobs.scheduler_client import SchedulerClient
from support.apps import app_with_login, echo
from support.harness import server_threads
from support.waiting import eventually, stays


def app_with_events(gate=None):
    """The list has each frame that was handled, and "closed" for the end of the lifespan."""
    app = app_with_login()
    events = echo(app, gate)

    @app.lifespan
    def lifespan():
        try:
            yield
        finally:
            events.append("closed")

    return app, events


def fail(*_, **__):
    raise LookupError("a fault")


def leave(*_):
    sys.exit("a fault")


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Engine, "tick", fail),
        (Engine, "tick", leave),
        (Acceptor, "_accept", fail),
        (Acceptor, "_accept", leave),
        (SchedulerClient, "drain", fail),
        (SchedulerClient, "close", fail),
    ],
)
def test_it_drains_before_the_lifespan_ends(serve, gate, caplog, monkeypatch, owner, name, fault):
    app, events = app_with_events(gate)
    server = serve(app)
    peer = server.log_in("meter")
    peer.send_lines(b"wait", b"next")
    gate.expect()
    original = getattr(owner, name)

    def once(*arguments):
        monkeypatch.setattr(owner, name, original)
        fault()

    monkeypatch.setattr(owner, name, once)
    if owner is SchedulerClient:
        server.request_stop()
    elif owner is Acceptor:
        server.connect().half_close()
    eventually(lambda: "a fault" in caplog.text)
    assert stays(lambda: not events)
    gate.open()
    assert peer.finish() == b"wait\nnext\n"
    assert not server.wait()
    assert events == [b"wait", b"next", "closed"]


@pytest.mark.parametrize(("owner", "name"), [(Acceptor, "stop"), (Executor, "stop")])
def test_a_stop_that_fails_half_way_still_closes_every_socket(
    serve, caplog, monkeypatch, owner, name
):
    app, events = app_with_events()
    server = serve(app)
    peer = server.log_in("meter")
    original = getattr(owner, name)

    def and_fail(*arguments, **options):
        original(*arguments, **options)
        fail()

    monkeypatch.setattr(owner, name, and_fail)
    server.request_stop()
    assert not server.wait()
    assert peer.read_to_end() == b""
    assert events == ["closed"]
    assert "a fault" in caplog.text


def test_a_start_that_fails_half_way_stops_the_threads_it_started(monkeypatch):
    app, events = app_with_events()
    threads = server_threads()
    monkeypatch.setattr(Acceptor, "resume", fail)
    with pytest.raises(LookupError, match="a fault"):
        Server(app, port=0).start()
    assert events == ["closed"]
    eventually(lambda: server_threads() <= threads)


def test_a_node_that_fails_is_no_clean_stop(cluster, caplog):
    server = cluster.add(app_with_events()[0])
    node = server.server.wiring.node

    async def failing():
        fail()

    node.calls.call(lambda: node.spawn(failing()))
    assert not server.wait()
    assert "a fault" in caplog.text
