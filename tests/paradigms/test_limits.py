"""What each paradigm does at its thread limit, and when the system refuses a thread."""

import threading

import pytest

from bucketwheel import paradigms
from support.apps import app_with_login, echo, echo_app
from support.harness import PARADIGMS
from support.waiting import eventually, settled, stays


def block(server, count):
    peers = [server.connect() for _ in range(count)]
    for peer in peers:
        peer.send_lines(b"wait")
    return peers


@pytest.mark.parametrize("paradigm", PARADIGMS)
def test_no_more_handlers_run_than_the_limit_and_the_rest_wait(serve, gate, paradigm):
    server = serve(echo_app(gate), paradigm=paradigm, threads=3)
    peers = block(server, 8)
    gate.expect(3)
    assert settled(lambda: gate.arrivals) == 3
    gate.open()
    assert [peer.finish() for peer in peers] == [b"wait\n"] * 8


@pytest.mark.parametrize("paradigm", ["thread-pool", "thread-per-request"])
def test_one_unordered_device_may_use_every_thread_and_no_more(serve, gate, paradigm):
    peer = serve(echo_app(gate, ordered=False), paradigm=paradigm, threads=3).connect()
    peer.send_lines(*[b"wait"] * 8)
    gate.expect(3)
    assert settled(lambda: gate.arrivals) == 3
    gate.open()
    assert peer.finish() == b"wait\n" * 8


def test_per_connection_leaves_further_connections_in_the_system_queue(serve, caplog):
    server = serve(echo_app(), paradigm="thread-per-connection", threads=2)
    first, second, third = (server.connect() for _ in range(3))
    assert first.ask(b"hello") == second.ask(b"hello") == b"hello"
    third.send_lines(b"hello")
    eventually(lambda: server.statistics().accept_pauses)
    eventually(lambda: "OS queue" in caplog.text)
    assert third.hears_nothing()
    assert server.statistics().connections == 2
    first.close()
    assert third.read_line() == b"hello"


def test_per_connection_drains_the_connections_that_were_still_queued(serve):
    server = serve(echo_app(), paradigm="thread-per-connection", threads=1)
    peers = [server.connect() for _ in range(3)]
    for peer in peers:
        peer.send_lines(b"hello")
    server.request_stop()
    for peer in peers:
        assert peer.read_to_end() == b"hello\n"
        peer.close()
    assert server.wait()


@pytest.mark.parametrize("paradigm", ["thread-pool", "thread-per-object", "thread-per-request"])
def test_one_thread_is_enough_for_logins_and_their_devices(serve, paradigm):
    app = app_with_login()
    echo(app)
    server = serve(app, paradigm=paradigm, threads=1)
    assert [server.log_in(name).ask(b"hello") for name in "abca"] == [b"hello"] * 4


def test_the_pool_grows_while_handlers_block_and_shrinks_when_idle(serve, gate, monkeypatch):
    monkeypatch.setattr(paradigms.ThreadPool, "idle_seconds", 0.02)
    server = serve(echo_app(gate), paradigm="thread-pool", min_threads=2)
    server.expect(threads_alive=2)
    peers = block(server, 10)
    gate.expect(10)
    assert 10 <= server.statistics().threads_alive <= 20
    gate.open()
    server.expect(threads_alive=2)
    assert stays(lambda: server.statistics().threads_alive == 2)
    assert [peer.finish() for peer in peers] == [b"wait\n"] * 10


def test_the_pool_loses_no_frame_to_a_worker_that_is_retiring(serve, monkeypatch):
    monkeypatch.setattr(paradigms.ThreadPool, "idle_seconds", 0.0002)
    server = serve(echo_app(), paradigm="thread-pool")
    peers = [server.connect() for _ in range(4)]
    for _ in range(200):
        for peer in peers:
            peer.send_lines(b"hello")
        assert [peer.read_line() for peer in peers] == [b"hello"] * 4


@pytest.mark.parametrize("paradigm", PARADIGMS)
def test_a_thread_that_cannot_start_is_logged_and_tried_again(
    serve, gate, caplog, monkeypatch, paradigm
):
    server = serve(echo_app(gate), paradigm=paradigm)
    peers = block(server, 1)
    gate.expect()

    def refuse(*_):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        patch.setattr(paradigms.os_threads, "start_thread", refuse)
        patch.setattr(paradigms.threads, "start_thread", refuse)
        peers += block(server, 4)
        eventually(lambda: "can't start new thread" in caplog.text)
    if paradigm != "thread-per-object":  # As at its limit, those devices now share a thread.
        gate.expect(5)
    assert server.connect().ask(b"hello") == b"hello"
    gate.open()
    assert [peer.finish() for peer in peers] == [b"wait\n"] * 5
