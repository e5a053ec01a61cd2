import itertools
import math
import re
import signal
import subprocess
import sys
import threading

import pytest

from bucketwheel.clients.cli import simulate
from bucketwheel.clients.tally import Tally
from support.mock_server import MockServer, answering, refusing_port

collector = answering(lambda line: b"OK")


def failure(capsys, status=1, **options):
    """Run a simulation that must fail, and return its one line of stderr."""
    with pytest.raises(SystemExit) as raised:
        simulate(**{"devices": 2, "rate": 200, "seconds": 0.1, "seed": 1, **options})
    assert raised.value.code == status
    [line] = capsys.readouterr().err.splitlines()
    return line


def in_a_process(set_up, **options):
    code = f"from bucketwheel.clients.cli import simulate; {set_up}; simulate(**{options})"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", code], text=True, **pipes)


def test_each_device_reports_a_poisson_number_of_readings(capsys):
    with MockServer(collector) as server:
        simulate(port=server.port, devices=50, rate=50, seconds=0.2, seed=1)
    assert {lines[0] for lines in server.lines} == {b"HELLO sim-%d" % n for n in range(1, 51)}
    counts = [len(lines) - 1 for lines in server.lines]
    assert f"{sum(counts)} OK, 0 wrong, 0 missing" in capsys.readouterr().out
    # Such a count has its mean for its variance, where a timer's would have none.
    assert 8.5 < sum(counts) / 50 < 11.5
    assert 5 < sum((count - 10) ** 2 for count in counts) / 50 < 20


def test_a_seed_gives_the_same_readings_however_they_fall_into_batches():
    def readings():
        with MockServer(collector) as server:
            simulate(port=server.port, devices=4, rate=5000, seconds=0.01, seed=1)
        return sorted(server.lines)

    assert readings() == readings()


@pytest.mark.parametrize("rate", [1e-9, 500])
def test_commands_are_answered_and_counted_whether_idle_or_busy(capsys, rate):
    def script(peer):
        peer.read()
        peer.write(b"OK\nCMD 1 first")
        for line in peer:
            if line != b"ACK 2":
                peer.write(b"CMD 2 second" if line == b"ACK 1" else b"OK")

    with MockServer(script) as server:
        simulate(port=server.port, devices=3, rate=rate, seconds=0.5, seed=1)
    assert "Commands 6 answered" in capsys.readouterr().out
    assert all(b"ACK 2" in lines for lines in server.lines)


def test_one_wrong_reply_fails_the_run(capsys):
    numbers = itertools.count()
    with MockServer(answering(lambda _: b"OK" if next(numbers) else b"ERR \x1b[2J")) as server:
        line = failure(capsys, port=server.port)
    assert "1 wrong and 0 missing" in line
    assert r"'ERR \x1b[2J'" in line


def test_a_surplus_reply_fails_the_run(capsys):
    with MockServer(answering(lambda line: b"OK\nOK")) as server:
        assert "more replies than it asked for" in failure(capsys, port=server.port)


def test_a_missing_reply_fails_the_run_and_the_device_returns(capsys):
    def script(peer):
        if peer.number:
            collector(peer)
        else:
            peer.read()
            peer.write(b"OK")
            peer.read()

    with MockServer(script) as server:
        line = failure(capsys, port=server.port, devices=1, rate=5000)
    assert re.search(r"0 wrong and [1-9]\d* missing", line)
    assert server.lines[1][0] == b"HELLO sim-1"


def test_a_rate_out_of_reach_ends_on_time_and_says_so(capsys):
    with MockServer(collector) as server:
        simulate(port=server.port, devices=1, rate=1e12, seconds=0.05)
    assert "never sent" in capsys.readouterr().out


def test_a_refused_port_is_one_line(capsys):
    with refusing_port() as port:
        assert f"127.0.0.1:{port}: Connection refused" in failure(capsys, port=port)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("devices", 0),
        ("devices", 10**30),
        ("rate", -1),
        ("rate", math.nan),
        ("seconds", math.inf),
        ("port", 70000),
        ("timeout", 0),
        ("prefix", "a\nb"),
    ],
)
def test_a_meaningless_value_is_named(capsys, flag, value):
    with refusing_port() as port:
        assert f"--{flag} " in failure(capsys, status=2, **{"port": port, flag: value})


def test_raises_its_descriptor_limit_and_stops_tidily_on_ctrl_c():
    sending = threading.Event()
    low_limit = "from resource import *; setrlimit(RLIMIT_NOFILE, (20, 200))"
    with (
        MockServer(answering(lambda line: sending.set())) as server,
        in_a_process(low_limit, port=server.port, devices=60, seconds=30, timeout=30) as process,
    ):
        assert sending.wait(30)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, err) == (130, "")
    assert re.search(r"60 for .* s \(stopped early\)\n.*0 wrong, 0 missing", out)


def test_latency_quantiles_are_within_one_percent():
    tally = Tally()
    for milliseconds in range(1, 1001):
        tally.add_ok(milliseconds / 1000)
    assert [tally.latency(q) for q in (0.5, 0.99, 1)] == pytest.approx([0.5, 0.99, 1], rel=0.01)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"udp": True}, "--udp needs a --protocol"),
        ({"udp": True, "protocol": "gt06"}, "gt06 does not run over UDP"),
        ({"udp": True, "protocol": "h02", "tls": True}, "TLS"),
        ({"protocol": "h02", "device_secret_file": "secret"}, "h02 has no tokens"),
    ],
)
def test_flags_that_do_not_suit_the_protocol_are_refused(capsys, options, cause):
    with refusing_port() as port:
        assert cause in failure(capsys, status=2, port=port, **options)


def test_a_protocols_wrong_reply_fails_the_run(capsys):
    def script(peer):
        for line in peer:
            peer.write(b"#AL#1\r" if line.startswith(b"#L#") else b"#AD#16\r")

    with MockServer(script) as server:
        line = failure(capsys, port=server.port, protocol="wialon", devices=1)
    assert "got '#AD#16' in place of '#AD#1'" in line
