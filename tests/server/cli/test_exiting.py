"""Which signals end a server, and what of the app's cannot keep it from ending."""

import os
import signal
from contextlib import closing

import pytest

from support.peer import Peer
from support.process import COMMAND, run, serving
from support.workers import device, has_ended, visit, workers, write_app

IN_LIFESPAN = """
import atexit, threading
from concurrent.futures import ThreadPoolExecutor

def hang():
    while not os.path.exists("go"):
        time.sleep(0.01)
    logging.warning("it has ended")

@app.lifespan
def lifespan():
    yield
    print("closing")
    %s
"""
# A thread is a daemon if the thread that makes it is, as the server's are.
THREAD = "threading.Thread(target=hang, name='mine', daemon=False).start()"
HANGS = {
    "thread": (THREAD, "the app's threads.*: mine"),
    "executor": ("ThreadPoolExecutor(1, 'mine').submit(hang)", "the app's threads.*: mine_0"),
    "atexit": ("atexit.register(hang)", "the app's threads and exit handlers.*: none"),
    "lifespan": ("hang()", "the stop: the app's lifespan"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", HANGS)
@pytest.mark.parametrize("target", ["alone", "supervisor", "worker"])
def test_a_second_signal_ends_what_hangs_and_names_it(tmp_path, kind, target):
    statement, cause = HANGS[kind]
    write_app(tmp_path, more=IN_LIFESPAN % statement)
    flags = [] if target == "alone" else ["--processes", 1]
    with serving("app.py", "--drain-timeout", "1h", *flags, cwd=tmp_path) as server:
        (pid,) = workers(server) if target == "worker" else [server.process.pid]
        os.kill(pid, signal.SIGTERM)
        server.expect("closing")
        os.kill(pid, signal.SIGTERM)
        server.expect(f"abandoned {cause}")
        if target == "worker":
            server.expect("exited with status 1")
            assert has_ended(pid)
        else:
            assert server.wait() == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["thread", "lifespan"])
def test_one_signal_is_enough_once_the_time_is_up(tmp_path, kind):
    statement, cause = HANGS[kind]
    write_app(tmp_path, more=IN_LIFESPAN % statement)
    with serving("app.py", "--drain-timeout", "1s", cwd=tmp_path) as server:
        assert server.stop() == 1
    server.expect(f"abandoned {cause}")


@pytest.mark.slow
def test_a_thread_does_not_keep_a_failed_start_alive(tmp_path):
    write_app(tmp_path, more=f"{IN_LIFESPAN % 'pass'}\n{THREAD}\n1 / 0")
    result = run("serve", "app.py", "--port", 0, cwd=tmp_path)
    assert result.returncode == 1
    assert "ZeroDivisionError" in result.stderr


def test_a_thread_that_ends_in_time_is_waited_for(tmp_path):
    write_app(tmp_path, more=IN_LIFESPAN % THREAD)
    with serving("app.py", cwd=tmp_path) as server:
        server.process.terminate()
        server.expect("closing")
        (tmp_path / "go").touch()
        assert server.wait() == 0
    assert "it has ended" in server.output


def test_a_second_sighup_does_not_abandon_the_drain(tmp_path):
    write_app(tmp_path)
    with serving("app.py", cwd=tmp_path) as server, device(server.port) as peer:
        with closing(Peer(server.port)) as idle:
            assert idle.ask(b"idle")
            peer.send_lines(b"hold")
            server.expect("handling hold")
            server.process.send_signal(signal.SIGHUP)
            server.expect("Stopping")
            server.process.send_signal(signal.SIGHUP)
            assert idle.read_to_end() == b""
        assert peer.hears_nothing()
        (tmp_path / "go").touch()
        assert b" one " in peer.finish()
        assert server.wait() == 0


@pytest.mark.parametrize(
    ("command", "more"),
    [(["nohup", COMMAND], ""), ([COMMAND], "import signal; signal.signal(1, lambda *_: None)")],
    ids=["nohup", "own-handler"],
)
def test_sighup_is_left_alone_if_it_is_spoken_for(tmp_path, command, more):
    write_app(tmp_path, more=more)
    with serving("app.py", cwd=tmp_path, command=command) as server:
        server.process.send_signal(signal.SIGHUP)
        assert visit(server.port) == visit(server.port)
        assert server.stop() == 0
    assert server.output.index("handling hi") < server.output.index("Stopping")
