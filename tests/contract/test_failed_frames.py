"""A frame that fails is kept, and can be run again as its device's turn."""

import pytest

from bucketwheel.clients.admin import AdminClient
from bucketwheel.server import App
from support.apps import app_with_login
from support.peer import numbered
from support.sinks import Table, kept
from support.waiting import eventually, stays


class Flaky:
    """A one-way app, unless it `replies`. Frames that start with "!" raise until it is mended."""

    def __init__(self, app, replies=False):
        self.is_mended = False
        self.peers = set()
        self.table = Table(app)

        @app.message
        def message(device, frame):
            if frame.startswith(b"!") and not self.is_mended:
                raise ValueError("not yet")
            self.peers.add((device.id, device.connection.peer))
            self.table.sink.put(frame)
            return frame if replies else None


@pytest.mark.parametrize("has_login", [True, False])
@pytest.mark.parametrize("has_left", [True, False])
def test_after_a_retry_every_line_has_been_handled(serve, tmp_path, has_login, has_left):
    flaky = Flaky(app := app_with_login() if has_login else App())
    server, admin = serve(app, data_dir=tmp_path), AdminClient(tmp_path)
    peer = server.log_in("meter") if has_login else server.connect()
    failing = [b"!" + each for each in numbered(20)]
    peer.send_lines(b"first", *failing, b"last")
    eventually(lambda: len(kept(server)) == 20 and len(flaky.table.rows) == 2)
    if has_left:
        peer.close()
        server.expect(connections=0)

    assert admin.retry_failed() == {"handled": 0, "failed": 20}
    assert [frame.encode() for _, frame in kept(server)] == failing
    flaky.is_mended = True
    assert admin.retry_failed() == {"handled": 20, "failed": 0}
    assert flaky.table.rows == [b"first", b"last", *failing]
    assert [address for _, address in flaky.peers] == [peer.address]
    assert kept(server) == []
    server.expect(dropped_replies=0, buffered_bytes=0)


def test_at_its_share_a_one_way_device_pauses_and_one_that_resends_is_closed(serve, tmp_path):
    app = app_with_login()
    handled = []

    @app.message
    def message(device, frame):
        handled.append(frame)
        if frame.startswith(b"!"):
            raise ValueError
        return frame if device.id == "asker" else None

    server = serve(app, data_dir=tmp_path, max_failed=10_000)
    large = b"!" * 1000
    sender, asker = server.log_in("sender"), server.log_in("asker")
    sender.send_lines(b"one way", large, b"!second", b"behind")
    eventually(lambda: b"!second" in handled)
    assert asker.ask(b"hello") == b"hello"
    asker.send_lines(large, b"!not kept")
    assert asker.finish() == b""
    assert stays(lambda: b"behind" not in handled)
    assert sorted(device for device, _ in kept(server)) == ["asker", "sender"]

    assert AdminClient(tmp_path).drop_failed(device="sender") == 1
    eventually(lambda: b"behind" in handled)
    eventually(lambda: ("sender", "!second") in kept(server))
