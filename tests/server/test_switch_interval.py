"""A serving process fits Python's switch interval to the load, unless its app has set one."""

import sys
from contextlib import ExitStack, closing

import pytest

from support.peer import Peer
from support.process import serving
from support.waiting import eventually, stays

pytestmark = pytest.mark.skipif(
    not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="there is no GIL to switch"
)

APP = """
import sys, threading
from bucketwheel.server import App

app, released, waiting = App(), threading.Event(), []

@app.message
def message(device, frame):
    if frame == b"wait":
        waiting.append(device)
        released.wait()
    elif frame == b"release":
        released.set()
    elif frame == b"count":
        return b"%d" % len(waiting)
    return b"%.0f ms" % (sys.getswitchinterval() * 1000)
"""


@pytest.mark.parametrize(
    ("own", "crowded", "calm"),
    [("", b"25 ms", b"5 ms"), ("sys.setswitchinterval(0.007)", b"7 ms", b"7 ms")],
)
def test_it_is_long_while_many_handlers_wait(tmp_path, own, crowded, calm):
    (tmp_path / "app.py").write_text(APP + own)
    with serving("app.py", "--threads", "200", cwd=tmp_path) as server, ExitStack() as stack:
        asker, *peers = (stack.enter_context(closing(Peer(server.port))) for _ in range(141))
        for peer in peers:
            peer.send_lines(b"wait")
        eventually(lambda: asker.ask(b"count") == b"140")
        eventually(lambda: stays(lambda: asker.ask(b"?") == crowded))
        asker.ask(b"release")
        for peer in peers:
            peer.read_line()
        eventually(lambda: asker.ask(b"?") == calm)
