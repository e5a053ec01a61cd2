"""The serve command, started the way systemd starts it."""

import socket
import sys

from support.collector import stored
from support.peer import Peer
from support.process import COMMAND, running
from support.waiting import PATIENCE

ACTIVATE = """
import os, sys
os.dup2(int(sys.argv[1]), 3)
os.environ.update(LISTEN_FDS="1", LISTEN_PID=str(os.getpid()))
os.execv(sys.argv[2], sys.argv[2:])
"""


def activated(listener, folder, env=None):
    command = sys.executable, "-c", ACTIVATE, str(listener.fileno()), COMMAND
    return running("serve", cwd=folder, env=env, command=command, pass_fds=[listener.fileno()])


def test_a_restart_is_announced_and_refuses_no_connection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A Unix socket's whole path could be too long.
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
    ):
        manager.bind("notify")
        manager.settimeout(PATIENCE)
        for name in b"first", b"second":
            early = Peer(listener.getsockname()[1])  # No server is running.
            early.send_lines(b"HELLO " + name, b"21.5")
            with activated(listener, tmp_path, {"NOTIFY_SOCKET": "notify"}) as server:
                assert manager.recv(100) == b"READY=1"
                assert early.finish() == b"OK\nOK\n"
                early.close()
                assert server.stop() == 0
                assert manager.recv(100) == b"STOPPING=1"
    assert stored(tmp_path / "bucketwheel-data") == [("first", "21.5"), ("second", "21.5")]


def test_an_inherited_address_beyond_loopback_needs_a_guard_too(tmp_path):
    with socket.create_server(("0.0.0.0", 0)) as listener, activated(listener, tmp_path) as server:
        assert server.wait() == 1
        assert "--allow-anonymous" in server.output


def test_sockets_meant_for_another_process_are_ignored(tmp_path):
    env = {"LISTEN_FDS": "1", "LISTEN_PID": "1"}
    with running("serve", "--port", 0, cwd=tmp_path, env=env) as server:
        assert server.port
