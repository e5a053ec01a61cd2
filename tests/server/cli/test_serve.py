import signal
import socket
import sys
from importlib.metadata import version

import pytest

from bucketwheel.server.settings import DECLARATIONS
from support.collector import converse, logged_in, stored
from support.process import COMMAND, run, running, serving

SHOUT = """
from bucketwheel.server import App
app = App()

@app.message
def shout(device, frame):
    if frame.startswith(b"fail"):
        raise ValueError(frame.decode().replace("|", "\\n"))
    return frame.upper()
"""

# Its handler returns only once a file named "go" exists.
HELD = """
import os, threading, time
from bucketwheel.server import Accept, App
app = App()
app.login(lambda connection, frame: Accept(frame.split()[1].decode(), reply=b"OK"))

@app.message
def hold(device, frame):
    print("handling")
    while not os.path.exists("go"):
        time.sleep(0.01)
    return frame

@app.lifespan
def lifespan():
    yield
    print("closed")
"""

ONE_THREAD = """
from bucketwheel.paradigms import Paradigm

class OneThread(Paradigm):
    def run(self):
        while turn := self.turns.fetch():
            turn.run()
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "server.py").write_text(SHOUT)
    (tmp_path / "held.py").write_text(HELD)
    return tmp_path


def assert_short_refusal(result, *phrases):
    assert result.returncode > 0
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) <= 2, result.stderr
    for phrase in phrases:
        assert phrase in result.stderr


def test_version(tmp_path):
    assert run("--version", cwd=tmp_path).stdout.strip() == version("bucketwheel")


def test_help_shows_every_setting(tmp_path):
    shown = run("serve", "--help", cwd=tmp_path, env={"COLUMNS": "200"}).stdout
    assert [name for name in DECLARATIONS if f"--{name.replace('_', '-')} " not in shown] == []


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ([COMMAND], "server:app"),
        ([COMMAND], "server.py"),
        ([sys.executable, "-m", "bucketwheel"], "server:app"),
    ],
)
def test_it_serves_a_users_own_server_py(folder, command, target):
    with serving(target, cwd=folder, command=command) as server:
        assert converse(server.port, b"hi\n") == [b"HI"]


def test_it_loads_a_paradigm_from_the_current_folder(folder):
    (folder / "mine.py").write_text(ONE_THREAD)
    with serving("server.py", "--paradigm", "mine:OneThread", cwd=folder) as server:
        assert converse(server.port, b"hi\n") == [b"HI"]
        server.expect("OneThread")


def test_without_an_app_it_collects_and_says_what_to_try(tmp_path):
    with serving(cwd=tmp_path) as server:
        server.expect(rf"(?s)nc 127.0.0.1 {server.port} .*HELLO.*bucketwheel readings\n")
        assert converse(server.port, b"HELLO m\n21.5\n") == [b"OK", b"OK"]
        assert server.stop() == 0
    assert stored(tmp_path / "bucketwheel-data") == [("m", "21.5")]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_finishes_what_has_arrived_and_exits_0(folder, number):
    with serving("held.py", cwd=folder) as server, logged_in(server.port, "m") as (peer, replies):
        peer.sendall(b"one\ntwo\n")
        server.expect("handling")
        server.process.send_signal(number)
        server.expect("(?i)stopping")
        (folder / "go").touch()
        assert replies.read() == b"one\ntwo\n"
        peer.shutdown(socket.SHUT_WR)
        assert server.wait() == 0
    assert "closed" in server.output
    assert "Traceback" not in server.output


@pytest.mark.parametrize(("timeout", "signals"), [("50ms", 1), ("1h", 2)])
def test_giving_up_the_drain_names_what_was_abandoned(folder, timeout, signals):
    with (
        serving("held.py", "--drain-timeout", timeout, cwd=folder) as server,
        logged_in(server.port, "meter-7") as (peer, _),
    ):
        peer.sendall(b"one\ntwo\n")
        server.expect("handling")
        for _ in range(signals):
            server.process.send_signal(signal.SIGTERM)
            server.expect("(?i)stopping")
        assert server.wait() == 1
    server.expect("(?i)abandon.*meter-7")


def test_a_signal_ends_a_start_that_hangs(folder):
    source = SHOUT + "@app.lifespan\ndef hang():\n print('opening')\n time.sleep(600)\n yield\n"
    (folder / "hang.py").write_text("import time\n" + source)
    with running("serve", "hang.py", "--port", 0, cwd=folder) as server:
        server.expect("opening")
        server.process.send_signal(signal.SIGINT)
        server.expect("(?i)stopping")
        assert server.stop(signal.SIGINT) == 1
    assert "Abandoned the start" in server.output


def test_text_from_a_device_stays_text_in_the_log(folder):
    with serving("server.py", cwd=folder) as server:
        converse(server.port, b"fail \x1b[2J|forged record\n")
        server.stop()
    assert r"ValueError: fail \x1b[2J" in server.output
    assert "\x1b" not in server.output
    assert "\nforged record" not in server.output


@pytest.mark.parametrize(
    ("args", "phrases"),
    [
        (["serv"], ["serv", "Did you mean", "serve"]),
        (["serve", "--treads", "4"], ["--treads", "Did you mean", "--threads"]),
        (["serve", "--threads", "2.5"], ["--threads must be a whole number", "'2.5'"]),
        (["serve", "--port", "0", "--paradigm", "thread-pol"], ["thread-pol", "thread-pool"]),
        (["serve", "--port", "0", "--paradigm", "nowhere:Mine"], ["nowhere"]),
        (["serve", "sever:app"], ["no module sever", "Did you mean server?"]),
        (["serve", "--port", "0", "--data-dir", "server.py"], ["is a file", "--data-dir"]),
    ],
)
def test_a_slip_gets_a_short_message(folder, args, phrases):
    assert_short_refusal(run(*args, cwd=folder), *phrases)


def test_a_second_server_is_told_what_the_first_holds(folder):
    with serving(cwd=folder) as first:
        assert_short_refusal(run("serve", "--port", 0, cwd=folder), "locked", "--data-dir")
        second = run("serve", "--port", first.port, "--data-dir", "other", cwd=folder)
        assert_short_refusal(second, str(first.port), "in use", "--port")


def test_an_async_job_is_refused_at_start(folder):
    (folder / "eager.py").write_text(SHOUT + "@app.job\nasync def eager(device): pass")
    assert_short_refusal(run("serve", "eager.py", "--port", 0, cwd=folder), "async def")


@pytest.mark.parametrize("fault", ["1 / 0", "@app.lifespan\ndef opening(): yield 1 / 0"])
def test_an_error_in_the_users_module_keeps_its_traceback(folder, fault):
    (folder / "broken.py").write_text(SHOUT + fault)
    result = run("serve", "broken:app", "--port", 0, cwd=folder)
    assert result.returncode == 1
    assert 'broken.py", line' in result.stderr
    assert "ZeroDivisionError" in result.stderr
