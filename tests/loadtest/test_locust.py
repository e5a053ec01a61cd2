"""locust patches its whole process, so it runs here only as a subprocess."""

import json
import urllib.request
from contextlib import suppress

import pytest

from bucketwheel.server.collector import collector
from support.certificates import write_authority
from support.collector import stored
from support.locust_process import LOCUSTFILE, locust
from support.mock_server import MockServer, answering, refusing_port
from support.waiting import eventually

pytestmark = pytest.mark.slow

EVERY_OUTCOME = """
from locust import task
from bucketwheel.loadtest.users import DeviceUser

class Script(DeviceUser):
    timeout = 1

    @task
    def once(self):
        for name in "good", "refused", "silent", "after":
            self.request(name.encode(), name=name)
        self.request(b"good", name="unexpected", expect=b"else")
        self.pipeline([b"good", b"refused", b"good", b"silent", b"silent"], name="pipeline")
        self.send(b"one-way")
        for host in {other_hosts}:
            other = DeviceUser(self.environment)
            other.host = host
            other.request(b"good")
        self.environment.runner.quit()
"""

SLEEPER = """
from locust import constant, task
from bucketwheel.clients import Commands
from bucketwheel.loadtest.users import DeviceUser

class Sleeper(DeviceUser):
    commands = Commands.collector(lambda text: None)
    wait_time = constant(3600)

    @task
    def once(self):
        self.request(b"up")
"""


def test_refusals_time_outs_and_err_are_failures(tmp_path):
    answers = {b"good": b"OK", b"refused": b"ERR no", b"after": b"OK"}
    with MockServer(answering(answers.get)) as server, refusing_port() as closed:
        other_hosts = [f"127.0.0.1:{closed}", f"http://127.0.0.1:{closed}"]
        (tmp_path / "script.py").write_text(EVERY_OUTCOME.format(other_hosts=other_hosts))
        flags = "--headless", "--run-time", "30", "--json"
        with locust(tmp_path, "script.py", server.port, *flags) as process:
            stats, log = process.communicate()
    rows = json.loads(stats)
    assert {row["name"]: (row["num_requests"], row["num_failures"]) for row in rows} == {
        "login": (5, 2),
        "good": (1, 0),
        "refused": (1, 1),
        "silent": (1, 1),
        "after": (1, 0),
        "unexpected": (1, 1),
        "pipeline": (5, 3),
        "send": (1, 0),
    }
    assert process.returncode == 1
    for cause in "Connection refused", "no answer within 1 s", "ERR no", "must look like tcp://":
        assert cause in log
    assert "Traceback" not in log


def test_a_user_answers_commands_between_its_tasks(tmp_path):
    def script(peer):
        peer.read()
        peer.write(b"OK")
        peer.read()
        peer.write(b"OK\nCMD 1 first")
        peer.read()
        peer.write(b"CMD 2 second")
        peer.read()

    (tmp_path / "script.py").write_text(SLEEPER)
    with MockServer(script) as server, locust(tmp_path, "script.py", server.port, "--headless"):
        eventually(lambda: server.lines and server.lines[0][1:] == [b"up", b"ACK 1", b"ACK 2"])


def test_forked_workers_never_share_a_device_id(tmp_path):
    with refusing_port() as master_port:
        pass
    flags = ["--headless", "--run-time", "30", "--processes", "2", "-u", "6", "-r", "100"]
    flags += ["--master-bind-host", "127.0.0.1", "--master-bind-port", str(master_port)]
    flags += ["--master-port", str(master_port), "Steady"]
    with (
        MockServer(answering(lambda line: b"OK")) as server,
        locust(tmp_path, LOCUSTFILE, server.port, *flags),
    ):
        eventually(lambda: len(server.lines) == 6 and all(server.lines))
    assert len({lines[0] for lines in server.lines}) == 6


def test_the_web_page_starts_a_run_and_counts_readings(tmp_path):
    with refusing_port() as web_port:
        pass
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def page(path, form=None):
        with suppress(OSError), browser.open(f"http://127.0.0.1:{web_port}/{path}", form) as reply:
            return json.load(reply)

    def readings():
        return [row for row in page("stats/requests")["stats"] if row["name"] == "reading"]

    with (
        MockServer(answering(lambda line: b"OK")) as server,
        locust(tmp_path, LOCUSTFILE, server.port, "--web-port", str(web_port), "Steady"),
    ):
        eventually(lambda: page("swarm", b"user_count=3&spawn_rate=100"))
        eventually(lambda: len(server.lines) == 3 and all(len(x) > 1 for x in server.lines))
        eventually(readings)
        assert readings()[0]["num_failures"] == 0


def test_the_locustfile_reaches_a_collector_with_tls_and_tokens(serve, tls_settings, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("sixteen letters or more")
    server = serve(collector(tmp_path), device_secret_file=secret, **tls_settings)
    guards = "--tls-ca", write_authority(tmp_path), "--device-secret-file", secret
    with locust(tmp_path, LOCUSTFILE, server.server.port, "--headless", "-u", "1", *guards):
        assert eventually(lambda: stored(tmp_path))[0][0].startswith("locust-")
