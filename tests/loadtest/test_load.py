import itertools
import socket
import sys
import threading

import psutil
import pytest

from bucketwheel.fastcore import MLLP, Framer
from bucketwheel.loadtest.launch import LaunchError, launch
from bucketwheel.loadtest.load import ECHO, Load, drive
from bucketwheel.server import Accept, App, Reject, Server
from support.certificates import client_context, write_server_files


def run(handler, *, app=None, **options):
    app = app or App()
    app.message(handler)
    with Server(app, port=0) as server:
        return drive(server.port, Load(**{"devices": 3, "seconds": 0.1, "warmup": 0} | options))


def echo(device, frame):
    return frame


class Semicolons(Framer):
    def split(self, data, eof):
        end = data.find(b";")
        return (None, 0) if end < 0 else (data[:end], end + 1)

    def encode(self, reply):
        return reply + b";"


@pytest.mark.parametrize("mode", [{}, {"depth": 8}, {"rate": 2000}, {"reconnect": True}], ids=str)
@pytest.mark.parametrize("framing", [MLLP(), Semicolons()], ids=["native", "python"])
def test_each_device_logs_in_and_goes_round_its_frames(mode, framing):
    app, seen = App(framing=framing), {}
    app.login(lambda connection, frame: Accept(frame.decode(), reply=b"OK"))

    def handler(device, frame):
        seen.setdefault(device.id, []).append(frame)
        return frame

    frames = [b"a{device}", b"b"]
    result = run(
        handler, app=app, framing=framing, login=b"d{device}", frames=frames, expect=ECHO, **mode
    )
    assert result.errors == {}
    assert seen
    assert result.replies <= sum(map(len, seen.values()))
    for name, got in seen.items():
        circle = itertools.cycle([b"a" + name[1:].encode(), b"b"])
        assert got == list(itertools.islice(circle, len(got)))
    assert 0 < result.latency.p50 <= result.latency.p99 <= result.latency.max


def test_a_frame_larger_than_the_socket_buffers():
    assert run(echo, frames=[b"x" * 900_000], depth=8, devices=1, expect=ECHO).errors == {}


@pytest.mark.parametrize(
    ("reply", "expect"), [(b"ERR no", None), (b"pong", ECHO), (b"OK?", b"OK")], ids=str
)
def test_a_wrong_reply_is_an_error_and_no_reply(reply, expect):
    result = run(lambda device, frame: reply, expect=expect)
    assert (set(result.errors), result.replies) == ({"wrong"}, 0)
    assert reply.decode() in result.first_error


def test_silence_is_counted_with_the_time_waited():
    result = run(lambda device, frame: None, timeout=0.05, depth=2)
    assert (result.errors, result.starved) == ({"unanswered": 6}, 3)
    assert result.latency.p50 >= 0.149


def test_an_open_loop_keeps_asking_a_silent_server():
    result = run(lambda device, frame: None, timeout=0.05, rate=1000)
    assert result.errors["unanswered"] > 3


def test_a_failing_handler_loses_its_connection():
    assert run(lambda device, frame: 1 / 0).errors == {"lost": 3}


def test_a_refused_login():
    app = App()
    app.login(lambda connection, frame: Reject(reply=b"ERR who?"))
    assert run(echo, app=app, login=b"me").errors == {"login": 3}


def test_a_greeting_is_not_a_reply():
    app = App()
    app.connect(lambda connection: b"welcome")
    assert run(echo, app=app, greeting=True, expect=ECHO).errors == {}


def test_a_port_that_does_not_listen():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = drive(closed.getsockname()[1], Load(devices=70))
    assert (result.errors, result.latency) == ({"connect": 70}, None)


def test_a_launched_server_is_measured_and_then_gone():
    serve = ["serve", "--port", "{port}", "--data-dir", "{scratch}"]
    threads = threading.active_count()
    with launch([sys.executable, "-m", "bucketwheel", *serve], ready="listening") as server:
        load = Load(devices=2, seconds=0.1, warmup=0, login=b"HELLO d{device}", expect=b"OK")
        assert drive(server.port, load, server.measuring()).errors == {}
    assert server.usage.peak_threads > 1
    assert server.usage.peak_memory > 2**20
    assert not psutil.pid_exists(server.process.pid)
    assert not server.scratch.exists()
    assert threading.active_count() <= threads


def test_a_server_that_does_not_start_is_quoted():
    with pytest.raises(LaunchError, match="status 1:\nno luck"):  # noqa: SIM117
        with launch([sys.executable, "-c", "exit('no luck')"]):
            pass


@pytest.mark.parametrize("mode", [{"depth": 4}, {"reconnect": True}], ids=str)
def test_tls(tmp_path, mode):
    app = App()
    app.message(echo)
    options = {"frames": [b"x" * 40_000], "expect": ECHO, "tls": client_context(), **mode}
    with Server(app, port=0, **write_server_files(tmp_path)) as server:
        result = drive(server.port, Load(devices=2, seconds=0.1, warmup=0, **options))
    assert result.errors == {}
    assert result.latency is not None
