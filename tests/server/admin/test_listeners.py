"""Who can reach the admin API, and how."""

import os
import socket
import stat
import subprocess
import sys
from contextlib import ExitStack

import pytest

from bucketwheel.clients.admin import AdminClient, AdminError, NoServer
from bucketwheel.server import Server, StartupError
from bucketwheel.server.admin.http import MAX_CONNECTIONS
from support.admin import fetch
from support.apps import echo_app
from support.waiting import PATIENCE


def admin_port(server):
    return int(server.admin_url.rpartition(":")[2])


def test_socket_and_token_are_for_the_owner_whatever_the_umask(serve, tmp_path):
    before = os.umask(0)
    try:
        serve(echo_app())
    finally:
        os.umask(before)
    for name in "admin.sock", "admin.token", "command.token", "read.token":
        assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600


def test_there_is_no_port_or_token_unless_asked_for(serve, admin, tmp_path):
    assert serve(echo_app(), admin_port=None).server.admin_url is None
    assert admin.status()["state"] == "running"
    assert list(tmp_path.glob("*.token")) == []


def test_the_port_is_on_loopback(serve):
    assert serve(echo_app()).server.admin_url.startswith("http://127.0.0.1:")


def test_the_folder_may_be_longer_than_a_socket_path(serve, tmp_path):
    folder = tmp_path / ("é" * 100) / ("x" * 200)
    harness = serve(echo_app(), data_dir=folder)
    assert AdminClient(folder).status()["address"] == harness.server.address
    harness.close()
    assert not (folder / "admin.sock").exists()


def test_a_stale_socket_is_no_server_and_is_replaced(serve, admin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind("admin.sock")
    with pytest.raises(NoServer):
        admin.status()
    serve(echo_app())
    assert admin.status()["state"] == "running"


def test_a_second_server_leaves_the_socket_of_the_first(serve, admin):
    first = serve(echo_app())
    with pytest.raises(StartupError, match="locked"):
        serve(echo_app())
    assert admin.status()["address"] == first.server.address


def test_the_port_wants_the_exact_token(serve, admin, tmp_path):
    server = serve(echo_app()).server
    token = (tmp_path / "admin.token").read_text().strip()
    for wrong in None, "Bearer", token, f"Basic {token}", f"Bearer {token[:-1]}", "Bearer \xff":
        for path in "/status", "/metrics", "/healthz", "/nothing":
            assert fetch(server, path, authorization=wrong)[0] == 401
    change = {"method": "PATCH", "body": '{"threads": 1}', "authorization": None}
    assert fetch(server, "/settings", **change)[0] == 401
    assert admin.status()["threads"] == 64
    assert fetch(server, "/healthz", authorization=f"bearer {token}") == (200, "ok\n")


def test_the_token_outlives_a_restart(serve, tmp_path):
    serve(echo_app()).close()
    token = (tmp_path / "admin.token").read_text().strip()
    assert AdminClient(url=serve(echo_app()).server.admin_url, token=token).status()


def test_a_token_may_be_saved_by_an_editor(serve, tmp_path):
    (tmp_path / "admin.token").write_bytes(b"\xef\xbb\xbfmine\r\n")
    assert AdminClient(url=serve(echo_app()).server.admin_url, token="mine").status()
    assert stat.S_IMODE((tmp_path / "admin.token").stat().st_mode) == 0o600


def test_an_empty_token_file_lets_nobody_in(serve, tmp_path):
    (tmp_path / "admin.token").write_text("\n")
    assert fetch(serve(echo_app()).server, "/status", authorization="Bearer ")[0] == 401


def test_a_start_that_fails_says_why(serve, tmp_path):
    with pytest.raises(StartupError, match="needs a data_dir"):
        Server(echo_app(), admin_port=0)
    taken = admin_port(serve(echo_app(), data_dir=tmp_path / "other").server)
    with pytest.raises(StartupError, match=r"in use.*--admin-port"):
        serve(echo_app(), admin_port=taken)
    assert not (tmp_path / "admin.sock").exists()


def test_idle_connections_give_way(serve):
    server = serve(echo_app()).server
    address = "127.0.0.1", admin_port(server)
    with ExitStack() as held:
        oldest = held.enter_context(socket.create_connection(address, PATIENCE))
        for _ in range(MAX_CONNECTIONS):
            assert fetch(server, "/healthz")[0] == 200
            held.enter_context(socket.create_connection(address, PATIENCE))
        assert fetch(server, "/healthz")[0] == 200
        assert oldest.recv(1) == b""


def test_the_devices_port_is_told_from_the_admin_port(serve):
    with pytest.raises(AdminError, match="not an admin API"):
        AdminClient(url=serve(echo_app()).server.address, token="x").status()


def test_aiohttp_is_not_loaded_without_a_data_folder():
    program = """if True:
        import sys
        import bucketwheel.server.cli.top
        from bucketwheel.server import App, Server
        app = App()
        app.message(lambda device, frame: None)
        with Server(app, port=0):
            assert not {"aiohttp", "prometheus_client", "trio"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=PATIENCE)
