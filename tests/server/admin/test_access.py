"""What each token may do, checked for every route that the server has."""

import http.client
import re
import signal
import socket
import sys
from contextlib import closing

import pytest

from bucketwheel.clients.admin import AdminClient, Refused
from bucketwheel.server import Accept, App, Server, StartupError
from bucketwheel.server.admin import http as admin_http
from support.admin import fetch
from support.apps import app_with_login, echo, echo_app
from support.process import run, serving
from support.waiting import PATIENCE, eventually

READ, COMMAND, ADMIN = TOKENS = "read.token", "command.token", "admin.token"


def token(folder, name):
    return (folder / name).read_text().strip()


@pytest.fixture
def routes(monkeypatch):
    """The (method, path) of each route that a server of this test serves."""
    found, original = [], admin_http.serving

    def serving(listeners, table, *more):
        for route in table:
            path = re.sub(r"\{action:(\w+).*?\}", r"\1", route.path)
            found.append((route.method, re.sub(r"\{\w+(:[^/]*)?\}", "1", path)))
        return original(listeners, table, *more)

    monkeypatch.setattr(admin_http, "serving", serving)
    return found


def status_of(server, method, path, bearer):
    """Reads the body only of a refusal, since a stream has no end."""
    address = server.admin_url.removeprefix("http://")
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        headers = {"Authorization": f"Bearer {bearer}"}
        connection.request(method, f"{path}?seconds=0.001", headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode() if response.status == 403 else ""


def smallest_for(method, path):
    if method == "GET" and not path.startswith("/tap"):
        return READ
    return COMMAND if path.startswith("/jobs") or (method, path) == ("POST", "/send") else ADMIN


def test_every_route_against_every_token(routes, serve, tmp_path):
    server = serve(echo_app()).server
    assert {("GET", "/events"), ("PATCH", "/settings"), ("POST", "/jobs/1/stop")} < set(routes)
    unknown = [("GET", "/tap"), ("GET", "/tap/1"), ("POST", "/new"), ("DELETE", "/send")]
    for method, path in [*routes, *unknown]:
        needed = smallest_for(method, path)
        assert status_of(server, method, path, "wrong")[0] == 401
        for name in TOKENS:
            status, text = status_of(server, method, path, token(tmp_path, name))
            if TOKENS.index(name) < TOKENS.index(needed):
                assert status == 403 and f"needs the token in {needed}" in text, (path, name)
            else:
                assert status not in (401, 403, 500), (method, path, name)


def test_no_smaller_token_loads_code_or_changes_settings(serve, admin, tmp_path, monkeypatch):
    (tmp_path / "never_loaded.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    server = serve(echo_app()).server
    before, change = server.settings, '{"strategy": "never_loaded:Mine", "threads": 3}'
    paths = "/settings", "/%73ettings", "/jobs/../settings", "/jobs/%2e%2e/settings", "/jobs/1/x"
    for name in READ, COMMAND:
        bearer = f"Bearer {token(tmp_path, name)}"
        for path in *paths, "/send", "/jobs":
            for method in "PATCH", "POST", "PUT":
                assert (
                    fetch(server, path, method=method, body=change, authorization=bearer)[0] > 399
                )
    client = AdminClient(url=server.admin_url, token=token(tmp_path, COMMAND))
    with pytest.raises(Refused, match="no job named"):
        client.submit_job("never_loaded:Mine", devices="*")
    assert server.settings == before and "never_loaded" not in sys.modules


@pytest.mark.slow
def test_no_get_shows_a_token_a_secret_login_or_a_password(routes, serve, admin, tmp_path):
    app = App()
    app.login(secret=True)(lambda _, frame: Accept(frame.split()[1].decode(), reply=b"OK"))
    echo(app)
    with closing(socket.socket()) as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://user:hunter2@127.0.0.1:{closed.getsockname()[1]}/in?token=hunter2"
        harness = serve(app, forward=[url])
        harness.connect().send_lines(b"hunter2")  # The hook raises.
        harness.log_in("hunter2 meter").send_lines(b"fail")
        harness.expect(errors=2)
        eventually(lambda: list(admin.failed_frames()) and admin.status()["forward"])
        bearer = f"Bearer {token(tmp_path, READ)}"
        shown = "".join(
            fetch(harness.server, f"{path}?id=meter&seconds=0.001", authorization=bearer)[1]
            for method, path in routes
            if method == "GET" and path != "/events"
        )
    assert "meter" in shown and "/in" in shown
    for secret in "hunter2", *(token(tmp_path, name) for name in TOKENS):
        assert secret not in shown


def test_a_folder_with_only_the_admin_token_gains_the_others(serve, tmp_path):
    (tmp_path / ADMIN).write_text("mine\n")
    serve(echo_app()).close()
    first = [token(tmp_path, name) for name in TOKENS]
    assert len(set(first)) == 3 and first[-1] == "mine"
    serve(echo_app())
    assert [token(tmp_path, name) for name in TOKENS] == first


def test_a_smaller_token_may_not_be_a_copy_of_a_larger(tmp_path):
    for name in READ, ADMIN:
        (tmp_path / name).write_text("mine\n")
    with pytest.raises(StartupError, match=r"read\.token holds the same token as admin\.token"):
        Server(echo_app(), port=0, data_dir=tmp_path, admin_port=0).start()


@pytest.mark.slow
def test_a_node_s_tokens_reach_a_device_on_another(cluster, tmp_path):
    app = app_with_login()
    echo(app)
    a, b = (cluster.add(app if x == "b" else echo_app(), data_dir=tmp_path / x) for x in "ab")
    peer = b.log_in("meter")
    assert peer.ask(b"up") == b"up"
    eventually(lambda: len(a.node.members) == 2)
    reader, commander = (
        AdminClient(url=a.server.admin_url, token=token(tmp_path / "a", x)) for x in TOKENS[:2]
    )
    assert reader.device("meter")["online"]
    for refused in lambda: reader.send("meter", "no"), lambda: commander.disconnect("meter"):
        with pytest.raises(Refused, match="needs the token"):
            refused()
    commander.send("meter", "yes")
    assert peer.read_line() == b"yes"


@pytest.mark.slow
def test_the_commands_take_each_token_before_and_after_a_reload(tmp_path):
    with serving("--processes", 2, "--admin-port", 0, "--data-dir", ".", cwd=tmp_path) as server:
        url = server.expect(r"admin API is at (\S+);")[1]

        def workers():
            return {each["pid"] for each in AdminClient(tmp_path).status()["workers"]}

        def command(name, *words):
            return run(*words, "--admin", url, "--token-file", name, cwd=tmp_path)

        old = workers()
        assert command(READ, "status").returncode == 0
        server.process.send_signal(signal.SIGHUP)
        for left in 1, 0:  # They are replaced one at a time.
            eventually(lambda left=left: len(old & workers()) <= left)
        assert command(READ, "devices").returncode == 0
        assert f"needs the token in {COMMAND}" in command(READ, "send", "d", "x").stderr
        assert "No device" in command(COMMAND, "send", "d", "x").stderr
        assert f"needs the token in {ADMIN}" in command(COMMAND, "set", "threads=3").stderr
        assert command(ADMIN, "set", "threads=3").returncode == 0


def test_a_secret_login_that_fails_in_the_handler_stays_secret(serve, admin, caplog):
    app = App()
    app.login(secret=True)(lambda _, frame: Accept("meter", reply=b"OK", handle=True))

    app.message(lambda device, frame: 1 / 0)
    harness = serve(app)
    harness.connect().send_lines(b"hunter2", b"reading")
    harness.expect(errors=2)
    eventually(lambda: list(admin.failed_frames()))
    assert len(list(admin.failed_frames())) == 1
    assert "reading" in caplog.text and "hunter2" not in caplog.text
