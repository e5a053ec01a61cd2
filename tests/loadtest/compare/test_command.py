import signal
import sys
import time

import psutil
import pytest

from bucketwheel.loadtest.compare.cli import _fitted_to
from bucketwheel.loadtest.compare.drivers import Locust, Native
from bucketwheel.loadtest.compare.preflight import preflight
from bucketwheel.loadtest.compare.recommendation import is_nearly_idle
from bucketwheel.loadtest.compare.results import CannotCompare, Contender
from bucketwheel.loadtest.compare.stage import serving
from bucketwheel.loadtest.load import Load
from support.process import run, running

HEAD = "from bucketwheel.server import *\napp = App()\n"
ECHO = "app.message(lambda device, frame: frame)\n"
QUICK = {"devices": 2, "seconds": 0.1, "warmup": 0}


def served(tmp_path, source):
    (tmp_path / "mine.py").write_text(HEAD + source)
    return serving(str(tmp_path / "mine.py"), Contender("thread-pool"))


@pytest.mark.slow
def test_a_whole_run_leaves_the_users_settings_alone(tmp_path):
    env = {"BUCKETWHEEL_DATA_DIR": "mine", "BUCKETWHEEL_ADMIN_PORT": "not a port"}
    flags = ["--devices", 2, "--seconds", 0.2, "--rounds", 1]
    with running("compare", *flags, cwd=tmp_path, env=env) as command:
        for paradigm in "pool", "per-connection", "per-request", "per-object":
            command.expect(f"Round 1 of 1, thread-{paradigm}: .* replies a second\n")
        assert command.wait() == 0
    assert "Recommended: --paradigm thread-" in command.output
    assert not any(tmp_path.iterdir())


def test_without_a_terminal_the_app_is_not_even_imported(tmp_path):
    (tmp_path / "mine.py").write_text("open('ran', 'w')")
    with running("compare", "mine.py", cwd=tmp_path) as command:
        assert command.wait() == 2
    assert "really run" in command.output
    assert "--yes" in command.output
    assert not (tmp_path / "ran").exists()


def test_an_output_that_cannot_be_written_is_refused_first(tmp_path):
    done = run("compare", "--json", "missing/out.json", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "no folder missing" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_leaves_nothing_behind(tmp_path, number):
    env = {"TMPDIR": str(tmp_path)}
    with running("compare", "--seconds", 30, cwd=tmp_path, env=env) as command:
        command.expect("Comparing")
        while not any(tmp_path.glob("*/data/admin.sock")) and command.process.poll() is None:
            time.sleep(0.01)
        servers = psutil.Process(command.process.pid).children()
        assert command.stop(number) == 128 + number
    assert [server.is_running() for server in servers] == [False]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("app.message(lambda device, frame: None)", "no reply to 'ping'"),
        ("app.message(lambda d, f: 1 / 0)\napp.error(lambda c, f, e: b'NAK')", "ZeroDivisionError"),
        (ECHO + "app.login(lambda connection, frame: Reject(b'NO'))", "refused the login 'd0'"),
    ],
    ids=["silent", "raises", "refuses"],
)
def test_a_rehearsal_names_the_cause(tmp_path, source, cause):
    load = Load(login=b"d{device}" if "login" in source else None)
    with served(tmp_path, source) as server, pytest.raises(CannotCompare, match=cause):
        preflight(server, load)


def test_a_greeting_a_silent_login_and_bare_replies_are_learnt(tmp_path):
    source = """
app.connect(lambda connection: b"welcome")
app.login(lambda connection, frame: Accept(frame.decode()))
app.message(lambda device, frame: Raw(b"ack"))
"""
    with served(tmp_path, source) as server:
        load = preflight(server, Load(login=b"d{device}", expect=b"ack", **QUICK))
        assert (load.greeting, load.login_reply) == (True, False)
        assert Native(load).round(server).errors == {}
        curve = [(each.offered, each.errors) for each in Native(load).curve(server, 1000)]
    assert curve == [(offered, {}) for offered in (100, 300, 500, 700, 900)]


def test_a_raise_that_the_reply_hides_is_an_error(tmp_path):
    source = "app.message(lambda device, frame: 1 / 0)\napp.error(lambda c, f, e: b'fine')"
    with served(tmp_path, source) as server:
        trial = Native(Load(**QUICK)).round(server)
    assert set(trial.errors) == {"raised"}
    assert trial.first_error == "ZeroDivisionError: division by zero"


@pytest.mark.slow
def test_a_locustfile_and_its_failures(tmp_path):
    (tmp_path / "fleet.py").write_text("""
from locust import constant, task
from bucketwheel.loadtest.users import DeviceUser

class Meter(DeviceUser):
    wait_time = constant(0.01)

    @task
    def report(self):
        self.request(b"a", expect=b"b")
""")
    with served(tmp_path, ECHO) as server:
        trial = Locust(tmp_path / "fleet.py", 2, 0.1).round(server)
    assert set(trial.errors) == {"failed"}


# A line logs in. After it, every frame in either direction starts with its length.
TWO_PHASES = """
class TwoPhases(Framer):
    name = None

    def split(self, data, eof):
        if self.name is None:
            line, ending, _ = data.partition(b"\\n")
            self.name = line.decode("ascii") if ending else None
            return (line, len(line) + 1) if ending else (None, 0)
        return (data[1 : data[0] + 1], data[0] + 1) if len(data) > data[0] else (None, 0)

    def encode(self, frame):
        return frame + b"\\n" if self.name is None else bytes([len(frame)]) + frame

app = App(framing=TwoPhases())
"""


@pytest.mark.parametrize(
    ("greeting", "welcome"),
    [("None", "b'hi ' + frame"), ("b'hello'", "b'hi ' + frame"), ("None", r"Raw(b'\xff\n')")],
    ids=["framed welcome", "greeting", "bare welcome"],
)
def test_a_framer_whose_state_changes_after_the_login(tmp_path, monkeypatch, greeting, welcome):
    monkeypatch.setattr(sys, "path", sys.path[:])
    source = f"""{TWO_PHASES}{ECHO}
app.connect(lambda connection: {greeting})
app.login(lambda connection, frame: Accept(frame.decode(), reply={welcome}))
"""
    path = tmp_path / "two_phases.py"
    path.write_text(HEAD + source)
    # From device 10 on, the welcome and the replies are a byte longer.
    load = Load(login=b"d{device}", frames=[b"t={device}"], **QUICK | {"devices": 11})
    try:
        load = _fitted_to(str(path), load)
    finally:
        sys.modules.pop(path.stem, None)
    with serving(str(path), Contender("thread-pool")) as server:
        trial = Native(preflight(server, load)).round(server)
    assert trial.errors == {}
    assert trial.replies_per_second


@pytest.mark.slow
@pytest.mark.parametrize(("pause", "is_idle"), [(0.3, True), (0, False)])
def test_users_that_pause_leave_the_server_idle_and_a_slow_handler_does_not(
    tmp_path, pause, is_idle
):
    (tmp_path / "fleet.py").write_text(f"""
from locust import constant, task
from bucketwheel.loadtest.users import DeviceUser

class Meter(DeviceUser):
    wait_time = constant({pause})

    @task
    def report(self):
        self.request(b"a")
""")
    source = "import time\napp.message(lambda device, frame: time.sleep(0.002) or b'OK')"
    with served(tmp_path, source) as server:
        trial = Locust(tmp_path / "fleet.py", 2, 1).round(server)
    assert trial.errors == {}
    assert is_nearly_idle(Contender("thread-pool", rounds=[trial])) == is_idle
