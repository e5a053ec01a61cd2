"""OK means on disk, whatever happens to the process or the disk afterwards."""

import itertools
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from support.collector import converse, logged_in, stored
from support.process import serving
from support.waiting import PATIENCE

WINDOWS = [1, 1, 1, 1, 10, 10, 200, 2000]  # Lines that each device sends before it waits.
MOST_LINES = 2_000_000


@pytest.mark.parametrize(
    "paradigm", ["thread-pool", "thread-per-connection", "thread-per-request", "thread-per-object"]
)
def test_kill_9_under_load_loses_no_acknowledged_line(tmp_path, paradigm):
    under_way = threading.Semaphore(0)

    def device(port, name, window):
        acknowledged = 0
        with suppress(ConnectionError), logged_in(port, name) as (peer, replies):
            for round in range(MOST_LINES // window):
                if round == 3:
                    under_way.release()
                peer.sendall(b"".join(b"%d\n" % (acknowledged + n) for n in range(window)))
                for _ in range(window):
                    reply = replies.readline()
                    if not reply.endswith(b"\n"):
                        return acknowledged
                    assert reply == b"OK\n"
                    acknowledged += 1
        return acknowledged

    options = ["--paradigm", paradigm, "--data-dir", tmp_path]
    with ThreadPoolExecutor(len(WINDOWS)) as pool, serving(*options, cwd=tmp_path) as server:
        fleet = [pool.submit(device, server.port, n, window) for n, window in enumerate(WINDOWS)]
        assert all(under_way.acquire(timeout=PATIENCE) for _ in fleet)
        assert server.stop(signal.SIGKILL) == -signal.SIGKILL

    # It is the next server that finds the lock and the log as the crash left them.
    with serving(*options, cwd=tmp_path) as server:
        assert converse(server.port, b"HELLO later\nagain\n") == [b"OK", b"OK"]
    rows = stored(tmp_path)
    for n, acknowledged in enumerate(future.result() for future in fleet):
        numbers = [int(payload) for name, payload in rows if name == str(n)]
        assert numbers == list(range(len(numbers)))
        assert len(numbers) >= acknowledged >= 3 * WINDOWS[n]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_disk_that_takes_no_more_gets_err_until_there_is_room(tmp_path):
    numbers, acknowledged = itertools.count(), []
    with (
        serving("--data-dir", tmp_path, cwd=tmp_path) as server,
        logged_in(server.port, "m") as (peer, replies),
    ):

        def report():
            line = f"{next(numbers):01000}"
            peer.sendall(f"{line}\n".encode())
            reply = replies.readline()
            if reply == b"OK\n":
                acknowledged.append(("m", line))
            return reply

        assert report() == b"OK\n"
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (200_000, most))
        refusal = next(reply for _ in range(2000) if (reply := report()) != b"OK\n")
        assert refusal.startswith(b"ERR not stored: ")

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (most, most))
        assert report() == b"OK\n"
        assert server.stop() == 0
    assert stored(tmp_path) == acknowledged
    assert 1 <= server.output.count("not stored") < 50
