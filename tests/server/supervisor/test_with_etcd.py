"""Nodes that are started in one folder with --etcd, with and without workers."""

import os
import re
import signal
import stat
from contextlib import ExitStack

import pytest

from support.collector import converse
from support.process import run, running
from support.workers import device, hasty_order, supervised

pytestmark = pytest.mark.slow


@pytest.fixture
def joining(etcd):
    urls = etcd["etcd"] if isinstance(etcd["etcd"], str) else ",".join(etcd["etcd"])
    return "--etcd", urls, "--etcd-prefix", etcd["etcd_prefix"]


def test_a_name_is_all_that_each_node_needs(tmp_path, joining):
    with ExitStack() as held:
        a, b = (
            held.enter_context(running("serve", *joining, "--node-name", *more, cwd=tmp_path))
            for more in (["a"], ["b", "--processes", 1])
        )
        assert a.port != b.port and {a.port, b.port} <= set(range(7450, 7550))
        a.expect("first free port from 7450")
        assert stat.S_IMODE((tmp_path / "bucketwheel-data").stat().st_mode) == 0o700
        assert converse(b.port, b"HELLO meter\n21.5\n") == [b"OK", b"OK"]
        assert "21.5" in run("readings", "--node-name", "b", cwd=tmp_path).stdout
        assert a.stop() == 0
        assert f":{b.port}" in run("status", cwd=tmp_path).stdout


def test_a_device_that_never_waits_keeps_its_order_among_one_ports_workers(tmp_path, joining):
    with supervised(tmp_path, *joining, "--node-name", "a", "--lease", "1h") as server:
        assert hasty_order(server, tmp_path, 150) == list(range(150))


def test_a_dead_workers_lease_is_revoked_in_etcd(tmp_path, joining):
    with supervised(tmp_path, *joining, "--node-name", "a", "--lease", "1h") as server:
        with device(server.port, b"meter") as before:
            epoch = int(before.ask(b"hi").split()[2])
            os.kill(before.pid, signal.SIGKILL)
        server.expect(r"worker a/[12] .* signal 9")
        with device(server.port, b"meter") as after:
            assert int(after.ask(b"hi").split()[2]) > epoch


def test_a_supervisor_does_not_take_a_running_nodes_name(tmp_path, joining):
    flags = *joining, "--node-name", "a", "--port", 0, "--lease", 2
    with running("serve", *flags, cwd=tmp_path) as first:
        assert first.port
        second = run("serve", *flags, "--processes", 2, "--data-dir", "other", cwd=tmp_path)
    assert second.returncode == 1
    assert re.search("Cannot join the cluster: another node is named a", second.stderr)
