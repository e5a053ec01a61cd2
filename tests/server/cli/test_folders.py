import socket
from pathlib import Path

import pytest

from bucketwheel.server import StartupError
from bucketwheel.server.cli import sources
from bucketwheel.server.cli.sources import load_settings, readings_folder, server_folder
from bucketwheel.server.collector import collector

ROOT = Path("bucketwheel-data")
ETCD = {"etcd": "http://127.0.0.1:2379"}  # Never called.
A, B, C = (ROOT / "nodes" / name for name in "abc")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*nodes):
    for node in nodes:
        node.mkdir(parents=True)
        (node / "readings.db").touch()


def test_only_a_node_of_a_cluster_gets_a_folder_of_its_own():
    assert load_settings(ETCD | {"node_name": "a"}, None).data_dir == A
    assert load_settings(ETCD, None).data_dir == ROOT / "nodes" / socket.gethostname()
    assert load_settings(ETCD | {"data_dir": str(ROOT)}, None).data_dir == ROOT
    assert load_settings({"node_name": "a"}, None).data_dir == ROOT
    assert server_folder({"node_name": "a"}) == server_folder({}) == ROOT


def test_a_running_node_is_preferred_to_one_that_is_stopped_or_frozen(serve, monkeypatch):
    make(A, B, C)
    with socket.socket(socket.AF_UNIX) as frozen:
        frozen.bind(str(B / "admin.sock"))
        frozen.listen()
        monkeypatch.setattr(sources, "PROBE_SECONDS", 0.01)
        assert server_folder({}) == B
        monkeypatch.setattr(sources, "PROBE_SECONDS", 15)
    serve(collector(C.absolute()), data_dir=C.absolute())
    assert server_folder({}) == C
    assert server_folder({"node_name": "a"}) == A
    with pytest.raises(StartupError, match=r"No node named d .* a, b, c"):
        server_folder({"node_name": "d"})


def test_readings_are_found_unless_there_is_a_choice():
    make(A)
    assert readings_folder({}) == A
    make(B)
    with pytest.raises(StartupError, match="--node-name a, --node-name b"):
        readings_folder({})
    assert readings_folder({"node_name": "b"}) == B
    assert readings_folder({"data_dir": ROOT}) == ROOT
