"""serve --reload, as a developer uses it."""

import os
import re
import signal
import sys
from contextlib import closing

import psutil
import pytest

from support.peer import Peer
from support.process import IN_OWN_GROUP, serving
from support.waiting import eventually

pytestmark = pytest.mark.slow

APP = """
import os, time
from bucketwheel.server import App
app = App()

@app.message
def answer(device, frame):
    print("handling", frame.decode())
    while frame == b"hold" and not os.path.exists("go"):
        time.sleep(0.01)
    return b"VERSION"
"""


def write(folder, version):
    (folder / "app.py").write_text(APP.replace("VERSION", version))


def connect(server, start):
    """To the server's first, second or later start."""
    server.expect(rf"(?s)(listening on.*){{{start}}}")
    port = re.findall(r"listening on \S+:(\d+)", server.output)[start - 1]
    return closing(Peer(int(port)))


def test_an_edit_drains_and_restarts_and_a_broken_one_waits_for_the_next(tmp_path):
    write(tmp_path, "one")
    with serving("app.py", "--reload", cwd=tmp_path) as server:
        with connect(server, 1) as peer:
            peer.send_lines(b"hold")
            server.expect("handling hold")
            write(tmp_path, "two")
            server.expect(r"(?s)app.py has changed.*Stopping")
            (tmp_path / "go").touch()
            assert peer.read_line() == b"one"
        with connect(server, 2) as peer:
            assert peer.ask(b"hi") == b"two"
        write(tmp_path, '"(')
        server.expect(r"(?s)SyntaxError.*It starts again when a file changes")
        write(tmp_path, "three")
        with connect(server, 3) as peer:
            assert peer.ask(b"hi") == b"three"
        assert server.stop() == 0


def test_the_config_file_is_watched_and_names_the_app(tmp_path):
    write(tmp_path, "one")
    (config := tmp_path / "settings.toml").write_text('app = "app.py"')
    with serving("--config", config.name, "--reload", cwd=tmp_path) as server:
        config.write_text('app = "app.py"\nparadigm = "thread-per-object"')
        server.expect("It runs app.py under thread-per-object")
        assert server.stop() == 0


def test_ctrl_c_reaches_the_server_once(tmp_path):
    write(tmp_path, "one")
    with serving("app.py", "--reload", cwd=tmp_path, command=IN_OWN_GROUP) as server:
        with connect(server, 1) as peer:
            peer.send_lines(b"hold")
            server.expect("handling hold")
            os.killpg(server.process.pid, signal.SIGINT)
            server.expect("Stopping")
            (tmp_path / "go").touch()
            assert peer.read_line() == b"one"
        assert server.wait() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs PR_SET_PDEATHSIG")
def test_the_server_does_not_outlive_a_killed_watcher(tmp_path):
    write(tmp_path, "one")
    with serving("app.py", "--reload", cwd=tmp_path) as server:
        (child,) = psutil.Process(server.process.pid).children()
        server.process.kill()
        server.expect("Stopping")
        eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_the_watch_follows_the_app_to_another_folder(tmp_path):
    for name in "here", "file", "module":
        (tmp_path / name).mkdir()
    write(tmp_path / "file", "one")
    write(tmp_path / "module", "two")
    (config := tmp_path / "here" / "settings.toml").write_text('app = "../file/app.py"')
    flags, path = ("--config", config, "--reload"), {"PYTHONPATH": str(tmp_path / "module")}
    with serving(*flags, cwd=config.parent, env=path) as server:
        config.write_text('app = "app:app"')
        with connect(server, 2) as peer:
            assert peer.ask(b"hi") == b"two"
        write(tmp_path / "module", "three")
        with connect(server, 3) as peer:
            assert peer.ask(b"hi") == b"three"
        assert server.stop() == 0
