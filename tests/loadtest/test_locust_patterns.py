"""The three kinds of traffic, from several processes, against the real server."""

import json
from collections import Counter
from contextlib import ExitStack

import pytest

from bucketwheel.fastcore import MLLP
from bucketwheel.server.collector import collector
from support.apps import app_with_login
from support.certificates import write_authority
from support.collector import stored
from support.locust_process import LOCUSTFILE, locust
from support.mock_server import refusing_port
from support.waiting import eventually

pytestmark = pytest.mark.slow

CLUSTER_SECONDS = 40  # A master and its workers each import locust, on cores that tests share.

OWN_FRAMER = """
import os, ssl
from bucketwheel.clients import Login
from bucketwheel.fastcore import MLLP
from bucketwheel.loadtest.patterns import BurstUser, SteadyUser, StormUser

class Analyser:
    framing = MLLP()
    tls = ssl.create_default_context(cafile="ca.pem")
    interval = 0.1
    expect = b"ACK"

    def login(self):
        return Login(self.device_id.encode())

    def reading(self):
        return f"{type(self).__name__}\\n{os.getpid()}".encode()

class Steady(Analyser, SteadyUser): pass
class Bursts(Analyser, BurstUser): burst_size = 5
class Storm(Analyser, StormUser): pass
"""

STORM_CLOCK = """
import json, time
from bucketwheel.loadtest.patterns import StormUser

due = []
for now in 1000.5, 1003.25, 1009.0, 1010.0:
    time.time = lambda: now
    due.append(now + StormUser(None).wait_time())
print(json.dumps(due), flush=True)
raise SystemExit
"""


def master_flags():
    with refusing_port() as port:
        pass
    flags = ["--headless", "--run-time", 40, "-r", 100, "--json"]
    return port, [*flags, "--master-bind-host", "127.0.0.1", "--master-bind-port", port]


def stop_and_count(process):
    """Return how often each row succeeded, where nothing may have failed."""
    process.terminate()
    stats, log = process.communicate()
    assert "Traceback" not in log
    rows, _ = json.JSONDecoder().raw_decode(stats[stats.index("[\n") :])
    assert not any(row["num_failures"] for row in rows), log
    return {row["name"]: row["num_requests"] for row in rows}


def test_processes_load_the_collector_over_tls_with_every_kind(serve, tls_settings, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("sixteen letters or more")
    server = serve(collector(tmp_path), device_secret_file=secret, **tls_settings)
    port, flags = master_flags()
    flags += ["--processes", 2, "--master-host", "127.0.0.1", "--master-port", port, "-u", 10]
    flags += ["--tls-ca", write_authority(tmp_path), "--device-secret-file", secret]

    def all_have_sent():
        readings = Counter(device for device, _ in stored(tmp_path))
        return len(readings) == 10 and max(readings.values()) >= 50

    with locust(tmp_path, LOCUSTFILE, server.server.port, *flags):
        eventually(all_have_sent, CLUSTER_SECONDS)
    assert server.statistics().errors == 0


def test_a_master_and_two_workers_with_another_framer_and_tls(serve, tls_settings, tmp_path):
    app = app_with_login(framing=MLLP())
    seen = []

    @app.message
    def note(device, frame):
        kind, process = frame.decode().split("\n")
        seen.append((kind, int(process), device.id, device.connection))
        return b"ACK"

    def connections(kind):
        """How many each device of that kind has used."""
        pairs = {(device, connection) for each, _, device, connection in seen[:] if each == kind}
        return list(Counter(device for device, _ in pairs).values())

    def has_run():
        frames = Counter(device for _, _, device, _ in seen[:])
        return len(frames) == 6 and min(frames.values()) > 5

    target = serve(app, **tls_settings).server.port
    write_authority(tmp_path)
    (tmp_path / "own.py").write_text(OWN_FRAMER)
    port, flags = master_flags()
    with ExitStack() as running:

        def start(*flags):
            return running.enter_context(locust(tmp_path, "own.py", target, *flags))

        master = start("--master", "--expect-workers", 2, "-u", 6, *flags)
        joining = "--worker", "--master-host", "127.0.0.1", "--master-port", port
        workers = [start(*joining) for _ in range(2)]
        eventually(has_run, CLUSTER_SECONDS)
        counts = stop_and_count(master)

    assert {process for _, process, _, _ in seen} == {worker.pid for worker in workers}
    assert connections("Steady") == connections("Bursts") == [1, 1]
    assert min(connections("Storm")) > 5
    assert counts.keys() == {"login", "reading", "burst", "after reconnect"}
    assert counts["burst"] % 5 == 0


def test_storm_users_come_back_at_the_same_instant_whenever_they_began(tmp_path):
    (tmp_path / "clock.py").write_text(STORM_CLOCK)
    with refusing_port() as port, locust(tmp_path, "clock.py", port, "--list") as process:
        assert json.loads(process.communicate()[0]) == [1010, 1010, 1010, 1020]
