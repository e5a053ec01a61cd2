"""Processes that share a listener accept one at a time."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from bucketwheel.fastcore.accepting import AcceptLock, accept_batch
from support.waiting import PATIENCE, stays

HOLD = "import fcntl, sys; fcntl.lockf(int(sys.argv[1]), fcntl.LOCK_EX); print(flush=True); input()"


@pytest.fixture
def file(tmp_path):
    with open(tmp_path / "rota", "wb") as file:
        yield file.fileno()


@pytest.fixture
def holder(file):
    """Another process, which is inside the turnstile."""
    command = [sys.executable, "-c", HOLD, str(file)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, pass_fds=[file], **pipes) as process:
        assert process.stdout.readline()
        yield process
        process.kill()


def accepted_in_order(accept_lock):
    """Whether three connections come with times that give their order."""
    with ExitStack() as held:
        listener = held.enter_context(socket.create_server(("127.0.0.1", 0)))
        address = listener.getsockname()
        peers = [held.enter_context(socket.create_connection(address)) for _ in range(3)]
        accepted = accept_batch(listener.fileno(), len(peers), accept_lock)
        for fd, *_ in accepted:
            os.close(fd)
        times = {peer: time for _, peer, _, time in accepted}
        assert {local_host for _, _, local_host, _ in accepted} == {"127.0.0.1"}
        first, second, third = (times[peer.getsockname()] for peer in peers)
        return first < second < third


def test_it_waits_for_a_holder_until_that_has_died(file, holder):
    with ThreadPoolExecutor() as threads:
        result = threads.submit(accepted_in_order, AcceptLock(file, 2 * PATIENCE))
        assert stays(lambda: not result.done())
        holder.kill()
        assert result.result(PATIENCE)


def test_a_frozen_holder_is_passed_by(file, holder):
    accept_lock = AcceptLock(file, 0.01)
    assert accepted_in_order(accept_lock) and accepted_in_order(accept_lock)


def test_it_lets_go_after_each_batch(file):
    assert accepted_in_order(AcceptLock(file, PATIENCE))
    command = [sys.executable, "-c", HOLD, str(file)]
    subprocess.run(command, pass_fds=[file], input=b"\n", timeout=PATIENCE, check=True)
