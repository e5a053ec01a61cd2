"""Other projects' senders, against `bucketwheel serve`."""

import re
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from bucketwheel.loadtest import launch
from bucketwheel.loadtest.benchmarks import rsyslog
from support import certificates
from support.process import running
from support.protocols import stored
from support.servers import require_server, reserve_port
from support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

RSYSLOG_CONFIG = """
global(workDirectory="{folder}" defaultNetstreamDriverCAFile="{folder}/ca.pem"
       defaultNetstreamDriverCertFile="{folder}/client.pem"
       defaultNetstreamDriverKeyFile="{folder}/client.pem")
module(load="imptcp")
module(load="omrelp")
main_queue(queue.size="200000")
input(type="imptcp" path="{folder}/input")
if $inputname == "imptcp" then action(target="127.0.0.1" port="{port}" {action}
    action.resumeRetryCount="-1" action.resumeInterval="1")
"""
RFC_5424 = 'template="RSYSLOG_SyslogProtocol23Format"'
RSYSLOG_OUTPUTS = {
    "tcp": ("syslog={}", 'type="omfwd" protocol="tcp"'),
    "counted": ("syslog={}", f'type="omfwd" protocol="tcp" TCP_Framing="octet-counted" {RFC_5424}'),
    "tls": (
        "syslog={}/tls",
        f'type="omfwd" protocol="tcp" TCP_Framing="octet-counted" {RFC_5424} StreamDriver="ossl" '
        'StreamDriverMode="1" StreamDriverAuthMode="x509/name" '
        'StreamDriverPermittedPeers="localhost"',
    ),
    "relp": ("relp={}", 'type="omrelp" windowSize="2048"'),
}


@pytest.fixture
def port():
    with ExitStack() as cleanup:
        yield reserve_port(cleanup)


@contextmanager
def served(folder, listener, *flags):
    with running("serve", "--listen", listener, "--data-dir=.", *flags, cwd=folder) as server:
        server.expect("listening on")
        yield server


def readings(folder, count):
    return eventually(lambda: len(found := stored(folder)) >= count and found)


@contextmanager
def relay(folder, port, action):
    """Yield a socket to an rsyslog that forwards each line."""
    command = rsyslog.rsyslogd("imptcp", "omrelp", "lmnsd_ossl")
    require_server(command, f"{rsyslog.MISSING}: on Debian run {rsyslog.INSTALL}")
    certificates.write_authority(folder)
    client = certificates.authority().issue_cert("relay.example", common_name="relay-1")
    client.private_key_and_cert_chain_pem.write_to_path(folder / "client.pem")
    config = folder / "rsyslog.conf"
    config.write_text(RSYSLOG_CONFIG.format(folder=folder, port=port, action=action))
    with (
        launch.running([*command, f"-f{config}"], folder / "rsyslog.log"),
        socket.socket(socket.AF_UNIX) as lines,
    ):
        lines.settimeout(PATIENCE)
        eventually(lambda: lines.connect_ex(str(folder / "input")) == 0)
        yield lines


def numbered(start, end):
    line = "<163>1 2026-03-01T12:00:00+01:00 gate-1 pumpd 77 - - débit {}\n"
    return "".join(map(line.format, range(start, end))).encode()


def test_mllp_send(tmp_path, port):
    program = Path(sys.executable).with_name("mllp_send")
    require_server(program.exists(), "python-hl7's mllp_send is not installed")
    message = "MSH|^~\\&|PUMP|ICU|LAB|MAIN|20260301120000||ORU^R01|{}|P|2.5\nOBX|1|NM|RATE||7\n"
    (tmp_path / "messages.hl7").write_text(message.format("A") + message.format("B"))
    with served(tmp_path, f"hl7={port}"):
        command = [program, "--loose", "-f", "messages.hl7", "-p", str(port), "127.0.0.1"]
        output = subprocess.check_output(command, cwd=tmp_path, timeout=PATIENCE)
    assert re.findall(rb"MSA\|(\w+\|\w+)", output) == [b"AA|A", b"AA|B"]
    found = [(x.device, x.data["control_id"], x.data["results"]) for x in stored(tmp_path)]
    assert found == [("PUMP|ICU", id, [{"test": "RATE", "value": "7"}]) for id in "AB"]


@pytest.mark.parametrize("format", ["--rfc3164", "--rfc5424"])
@pytest.mark.parametrize("flags", ["--udp", "--tcp", "--tcp --octet-count"])
def test_logger(tmp_path, port, flags, format):
    require_server("util-linux" in subprocess.getoutput("logger -V"), "logger is not installed")
    sent = [f"température {number}" for number in range(50 if flags == "--udp" else 1000)]
    command = f"logger -n 127.0.0.1 -P {port} {flags} {format} -t pumpd --id=77 -p local4.err"
    if format == "--rfc5424":
        command += r' --msgid FLOW --sd-id tank@1 --sd-param note="a\]b"'
    with served(tmp_path, f"syslog={port}" + "/udp" * (flags == "--udp")):
        subprocess.run(
            command.split(), input="\n".join(sent).encode(), check=True, timeout=PATIENCE
        )
        found = readings(tmp_path, len(sent))
    assert [reading.data["message"] for reading in found] == sent
    data = found[0].data
    assert [data[key] for key in ("facility", "severity", "app", "process")] == [
        20,
        3,
        "pumpd",
        "77",
    ]
    assert socket.gethostname().startswith(data["host"])
    assert abs(found[0].time - time.time()) < 600
    if format == "--rfc5424":
        assert (data["message_id"], data["structured_data"]["tank@1"]) == ("FLOW", {"note": "a]b"})


@pytest.mark.parametrize("output", RSYSLOG_OUTPUTS)
def test_rsyslog(tmp_path, port, output):
    listener, action = RSYSLOG_OUTPUTS[output]
    flags = []
    if output == "tls":
        certificates.write_server_files(tmp_path)
        certificates.write_authority(tmp_path)
        flags = ["--tls-cert=cert.pem", "--tls-key=key.pem", "--tls-client-ca=ca.pem"]
    with served(tmp_path, listener.format(port), *flags), relay(tmp_path, port, action) as lines:
        lines.sendall(numbered(0, 1000))
        found = readings(tmp_path, 1000)
    assert [reading.data["message"] for reading in found] == [f"débit {n}" for n in range(1000)]
    assert {reading.device for reading in found} == {"relay-1" if flags else "127.0.0.1"}
    expected = {"facility": 20, "severity": 3, "host": "gate-1", "app": "pumpd", "process": "77"}
    assert found[0].data == expected | {"message": "débit 0"}
    assert found[0].time is not None


def test_with_relp_a_kill_under_load_loses_no_message(tmp_path, port):
    enough, sent = threading.Event(), 0

    def feed(lines):
        nonlocal sent
        while sent < 150_000 and not enough.wait(0.02):
            lines.sendall(numbered(sent, sent + 100))
            sent += 100

    def count():
        with closing(sqlite3.connect(tmp_path / "readings.db")) as database:
            return database.execute("SELECT count(*) FROM readings").fetchone()[0]

    def messages():
        time.sleep(0.1)  # Reading them all must leave the server some processor time.
        return {reading.data["message"] for reading in stored(tmp_path)}

    with relay(tmp_path, port, RSYSLOG_OUTPUTS["relp"][1]) as lines, ThreadPoolExecutor() as pool:
        feeding = pool.submit(feed, lines)
        try:
            for ending in signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM:
                with served(tmp_path, f"relp={port}") as server:
                    before = count()
                    eventually(lambda before=before: count() > before + 500)
                    if ending == signal.SIGTERM:
                        enough.set()
                        feeding.result()
                        eventually(lambda: f"débit {sent - 1}" in messages())
                    server.stop(ending)
        finally:
            enough.set()
    assert messages() == {f"débit {number}" for number in range(sent)}
