"""The command and the clients against the real server."""

import subprocess
import sys

import pytest

from bucketwheel.clients import BlockingClient, Login
from bucketwheel.server import Server
from bucketwheel.server.collector import collector
from support.collector import stored


@pytest.fixture
def port(tmp_path):
    with Server(collector(tmp_path), data_dir=tmp_path, port=0) as server:
        yield server.port


def simulate(port, flags):
    command = [sys.executable, "-m", "bucketwheel", "simulate", "--port", str(port), *flags.split()]
    return subprocess.run(command, capture_output=True, text=True)


def test_simulate_counts_what_the_collector_stored(tmp_path, port):
    result = simulate(port, "--devices 20 --rate 50 --seconds 0.2 --seed 1")
    assert (result.returncode, result.stderr) == (0, "")
    assert len({device for device, _ in stored(tmp_path)}) == 20
    assert f" {len(stored(tmp_path))} OK, 0 wrong, 0 missing" in result.stdout


def test_a_fraction_of_a_device_is_refused_not_rounded(port):
    result = simulate(port, "--devices 1.5")
    assert result.returncode == 2
    assert "--devices: it must be a whole number" in result.stderr


def test_pipelined_and_one_way_readings_are_stored_in_order(tmp_path, port):
    frames = [b"%d" % number for number in range(4000)]
    with BlockingClient("127.0.0.1", port, login=Login.hello("d")) as client:
        assert client.pipeline(frames[:2000]) == [b"OK"] * 2000
        for frame in frames[2000:]:
            client.send(frame)
    assert stored(tmp_path) == [("d", frame.decode()) for frame in frames]
