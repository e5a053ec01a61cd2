"""The online hook is a device's first turn, and with the disconnect hook it ends with the truth."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from bucketwheel.server import Accept, App
from bucketwheel.server.devices.socket_limit import MAX_SOCKETS
from support.apps import app_with_login, echo, note_changes
from support.waiting import eventually, stays


def identifying_app(**options):
    app = App(**options)
    app.identify(lambda connection, frame: frame.decode())
    return app


@pytest.mark.slow
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("make_app", [app_with_login, identifying_app, App])
def test_it_ends_before_the_first_frame_runs(serve, gate, make_app, ordered):
    app = make_app(ordered=ordered)
    handled = echo(app)
    app.online(lambda device: gate.wait())
    peer = serve(app).connect()
    peer.send_lines(b"meter", b"meter")
    gate.expect()
    assert stays(lambda: handled == [])
    gate.open()
    assert peer.finish().endswith(b"meter\n")
    assert gate.arrivals == 1


def test_it_may_be_async_and_sees_what_the_login_set(serve):
    app = App()
    app.login(lambda _, frame: Accept("meter", reply=b"OK", handle=True, group="north"))
    echo(app)

    @app.online
    async def online(device):
        await asyncio.sleep(0)
        device.send(device.group.encode())

    peer = serve(app).connect()
    peer.send_lines(b"hello")
    assert peer.read_lines(3) == [b"OK", b"north", b"hello"]


def test_a_login_during_the_disconnect_hook_is_announced_after_it(serve, gate):
    app, changes = app_with_login(), []
    echo(app)
    app.online(lambda device: changes.append("online"))
    app.disconnect(lambda device, reason: gate.wait() or changes.append("offline"))
    server = serve(app)
    server.log_in("meter").finish()
    gate.expect()
    peer = server.log_in("meter")
    gate.open()
    assert peer.ask(b"reading") == b"reading"
    assert changes == ["online", "offline", "online"]


@pytest.mark.slow
def test_a_takeover_is_announced_with_no_disconnect(serve):
    app = app_with_login()
    echo(app)
    changes = note_changes(app)
    server = serve(app)
    old, new = server.log_in("meter"), server.log_in("meter")
    old.finish()
    server.expect(connections=1)
    assert new.ask(b"reading") == b"reading"
    assert changes == [("meter", True)] * 2
    new.close()
    eventually(lambda: changes[2:] == [("meter", False)])


@pytest.mark.slow
def test_a_silent_connection_that_was_announced_is_disconnected_too(serve):
    app = App()
    echo(app)
    changes = note_changes(app)
    peer = serve(app).connect()
    eventually(lambda: changes)
    peer.close()
    eventually(lambda: [is_online for _, is_online in changes] == [True, False])


@pytest.mark.slow
def test_a_hook_that_raises_is_counted_and_the_device_is_served(serve, caplog):
    app = app_with_login()
    echo(app)
    app.online(lambda device: 1 / 0)
    server = serve(app)
    assert server.log_in("meter").ask(b"reading") == b"reading"
    server.expect(errors=1)
    assert "the online hook failed" in caplog.text


@pytest.mark.slow
@pytest.mark.lone_server  # A node reads nothing behind a login until the device is free.
def test_a_stuck_device_that_keeps_reconnecting_holds_few_places(serve, gate):
    app, changes = app_with_login(), []
    echo(app)
    app.online(lambda device: gate.wait() or changes.append(True))
    app.disconnect(lambda device, reason: changes.append(False))
    server = serve(app)
    for _ in range(5 * MAX_SOCKETS):
        server.log_in("meter").finish()
    eventually(lambda: server.statistics().connections <= 2 * MAX_SOCKETS + 2)
    gate.open()
    server.expect(connections=0)
    assert changes[-1] is False


@pytest.mark.slow
@pytest.mark.parametrize("make_app", [app_with_login, identifying_app])
def test_a_reconnect_storm_ends_with_the_truth(serve, make_app):
    app = make_app()
    echo(app)
    changes = note_changes(app)
    server = serve(app)

    def reconnect(number):
        for attempt in range(6):
            peer = server.connect()
            peer.ask(b"%d" % number)
            if attempt < 5 or number % 2:
                peer.reset() if attempt % 2 else peer.close()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(reconnect, range(20)))
    server.expect(connections=10)
    truth = {str(number): number % 2 == 0 for number in range(20)}
    eventually(lambda: dict(changes) == truth)
    assert stays(lambda: dict(changes) == truth)
