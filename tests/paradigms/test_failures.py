"""A paradigm that raises stops the server in order: nothing is acknowledged after the lifespan."""

import pytest

from bucketwheel.paradigms import ThreadPool
from bucketwheel.server import App
from bucketwheel.server.devices.registry import Registry
from support.apps import app_with_login, echo, note_disconnects
from support.waiting import eventually


@pytest.mark.parametrize(
    "method", ["device_forgotten", "connection_closed", "connection_opened", "room_for_connections"]
)
def test_the_server_drains_before_the_lifespan_ends_and_says_that_it_failed(
    serve, gate, caplog, method
):
    class Faulty(ThreadPool):
        pass

    app = app_with_login()
    events = echo(app, gate)

    @app.lifespan
    def lifespan():
        yield
        events.append("closed")

    server = serve(app, paradigm=Faulty, forget_after=0.01)
    staying, leaving = server.log_in("staying"), server.log_in("leaving")
    staying.send_lines(b"wait", b"last")
    gate.expect()
    setattr(Faulty, method, lambda *_: 1 / 0)
    leaving.close()
    server.refuses_connections()
    eventually(lambda: server.server.is_stopping)
    gate.open()
    assert staying.finish() == b"wait\nlast\n"
    assert not server.wait()
    assert events == [b"wait", b"last", "closed"]
    assert "ZeroDivisionError" in caplog.text


def test_a_fault_in_closing_one_connection_does_not_keep_the_others_open(serve, monkeypatch):
    app = App()
    echo(app)
    disconnects = note_disconnects(app)
    remove = Registry.remove

    def remove_and_fail(*args, **options):
        remove(*args, **options)
        raise MemoryError

    server = serve(app)
    peers = [server.connect() for _ in range(50)]
    assert [peer.ask(b"hello") for peer in peers] == [b"hello"] * 50
    monkeypatch.setattr(Registry, "remove", remove_and_fail)
    for peer in peers:
        peer.close()
    assert not server.wait()
    assert len(disconnects) == 50
