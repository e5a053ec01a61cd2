"""A request in progress is never cut, and one that is refused has done nothing."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from bucketwheel.clients.admin import AdminClient, AdminError, Refused
from bucketwheel.server.admin import http
from support.admin import app_of_any_id, fetch
from support.waiting import PATIENCE, eventually


@pytest.fixture
def threads():
    with ThreadPoolExecutor(100) as threads:
        yield threads


def token_of(server):
    return (server.settings.data_dir / "admin.token").read_text().strip()


def connect(server):
    port = int(server.admin_url.rpartition(":")[2])
    return socket.create_connection(("127.0.0.1", port), PATIENCE)


@pytest.mark.parametrize("listener", ["socket", "port"])
def test_a_hundred_waiting_commands_are_all_answered(serve, admin, threads, listener):
    harness = serve(app_of_any_id())
    if listener == "port":
        admin = AdminClient(url=harness.server.admin_url, token=token_of(harness.server))
    peers = [harness.log_in(f"m{n}") for n in range(100)]
    sent = [threads.submit(admin.send, f"m{n}", "?", wait=PATIENCE) for n in range(100)]
    assert [peer.read_line() for peer in peers] == [b"?"] * 100
    for n, peer in enumerate(peers):
        peer.send_lines(b"%d" % n)
    assert [each.result() for each in sent] == [b"%d" % n for n in range(100)]


def test_idle_connections_do_not_push_out_a_request(serve, threads, monkeypatch):
    monkeypatch.setattr(http, "MAX_CONNECTIONS", 4)
    harness = serve(app_of_any_id())
    peer, server = harness.log_in("m"), harness.server
    body = f'{{"data": "?", "wait": {PATIENCE}}}'
    sent = threads.submit(fetch, server, "/send?id=m", method="POST", body=body)
    assert peer.read_line() == b"?"
    with ExitStack() as held:
        idle = [held.enter_context(connect(server)) for _ in range(10)]
        assert fetch(server, "/healthz")[0] == 200
        assert idle[0].recv(1) == b""
    peer.send_lines(b"!")
    assert sent.result()[0] == 200


@pytest.mark.parametrize("limit", ["MAX_REQUESTS", "MAX_REQUESTS_OF_A_ROUTE"])
def test_a_request_past_the_limit_is_refused_before_it_acts(
    serve, admin, threads, monkeypatch, limit
):
    monkeypatch.setattr(http, limit, 1)
    harness = serve(app_of_any_id())
    first, second = harness.log_in("a"), harness.log_in("b")
    sent = threads.submit(admin.send, "a", "?", wait=PATIENCE)
    assert first.read_line() == b"?"
    with pytest.raises(Refused, match="Nothing was done") as refusal:
        admin.send("b", "refused")
    assert refusal.value.status == 503
    if limit == "MAX_REQUESTS_OF_A_ROUTE":
        assert admin.status()["state"] == "running"
    first.send_lines(b"!")
    assert sent.result() == b"!"
    eventually(lambda: threads.submit(admin.send, "b", "taken").exception() is None)
    assert second.read_line() == b"taken"


def test_a_request_that_outlasts_a_stop_is_answered(serve, admin, threads, gate):
    app = app_of_any_id()

    @app.job(partitions=lambda: gate.wait() or [(0, {})])
    def slow(): ...

    harness = serve(app)
    submitted = threads.submit(admin.submit_job, "slow")
    gate.expect()
    harness.close()
    with pytest.raises(Refused, match="may have taken effect") as refusal:
        submitted.result()
    assert refusal.value.status == 502


CHUNKED = "Authorization: Bearer {0}\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    "rest",
    [
        "Authorization: Bearer {0}\r\r\n\r\n",
        "Authorization: Bearer {0}\n\r\n",
        "Authorization: Bearer {0}\0\r\n\r\n",
        "Authorization : Bearer {0}\r\n\r\n",
        "Authorization Bearer {0}\r\n\r\n",
        "Authorization: Bearer {0}" + " x" * 5000 + "\r\n\r\n",
        CHUNKED + "Authorization: Bearer {0}\r\n\r\n",
    ],
    ids=["CR", "LF", "NUL", "space", "no colon", "too long", "bad chunk"],
)
def test_a_malformed_request_is_quoted_in_no_log_and_no_answer(serve, caplog, rest):
    caplog.set_level("DEBUG")
    server = serve(app_of_any_id()).server
    token = token_of(server)
    with connect(server) as client, client.makefile("rb") as answers:
        client.sendall(f"POST /send?id=m HTTP/1.1\r\nHost: x\r\n{rest.format(token)}".encode())
        answer = answers.read().decode()
    assert token[:12] not in answer + caplog.text
    assert " 400 " in answer
    assert "not valid HTTP" in answer
    assert "not valid HTTP" in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "http://admin:SECRET@{}",
        "admin:SECRET@{}",
        "http://{}/?token=SECRET",
        "ftp://admin:SECRET@{}",
        "http://admin:SECRET/x@{}",
    ],
)
def test_the_client_repeats_no_credentials_from_a_url(serve, url):
    devices_port = serve(app_of_any_id()).server.address
    with pytest.raises((AdminError, ValueError)) as error:
        AdminClient(url=url.format(devices_port), token="x").status()
    assert "SECRET" not in str(error.value)


def test_the_client_does_not_repeat_a_token_that_it_refuses(serve):
    with pytest.raises(ValueError, match="one word") as error:
        AdminClient(url=serve(app_of_any_id()).server.admin_url, token="SECRET\r")
    assert "SECRET" not in str(error.value)
