"""Calls between nodes: who may make them, and what a caller learns when one fails."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import msgspec
import pytest

from bucketwheel.server import StartupError
from bucketwheel.server.cluster.rpc import server
from bucketwheel.server.cluster.rpc.calls import (
    AuthenticationError,
    Call,
    NoAnswer,
    NotDelivered,
    SignedConnection,
)
from bucketwheel.server.errors import RequestError
from bucketwheel.server.settings import Settings
from support.apps import echo_app
from support.certificates import client_context, write_authority, write_server_files
from support.waiting import PATIENCE, eventually

SAY = Call("say", str, str)
# The fixture's store stands in for it. It is here because without it a node keeps to loopback.
ETCD = {"etcd": "127.0.0.1:1"}


def answer(harness, function=None):
    """Returns a list of what it is asked."""
    heard = []

    async def say(text):
        heard.append(text)
        return await function(text) if function else text.upper()

    harness.server.wiring.peers.answer(SAY, say)
    return heard


def member(harness, name):
    return eventually(lambda: harness.node.nodes.rows.get(name))


def call(harness, to, text="hello", timeout=PATIENCE):
    to = member(harness, to) if isinstance(to, str) else to
    return harness.node.run(lambda: harness.server.wiring.peers.call(to, SAY, text, timeout))


@pytest.fixture
def pair(cluster):
    return cluster.add(echo_app(), "a"), cluster.add(echo_app(), "b")


@pytest.fixture
def node_tls(tmp_path):
    files = {f"node_{name}": path for name, path in write_server_files(tmp_path).items()}
    return files | {"node_tls_ca": write_authority(tmp_path)}


def test_a_node_calls_another_or_itself_with_any_text(pair):
    a, b = pair
    answer(b)
    assert call(a, "b", "lone\udc80 電") == call(b, "b", "lone\udc80 電") == "LONE\udc80 電"
    assert member(a, "b").url.startswith("tcp://127.0.0.1:")


def test_a_thousand_calls_are_under_way_at_once(pair):
    a, b = pair
    all_there = asyncio.Barrier(1000)

    async def meet(text):
        await all_there.wait()
        return text

    answer(b, meet)
    texts, to = [str(number) for number in range(1000)], member(a, "b")

    async def call_all():
        return await asyncio.gather(
            *(a.server.wiring.peers.call(to, SAY, t, PATIENCE) for t in texts)
        )

    assert a.node.run(call_all) == texts


def test_a_refusal_and_a_bug_reach_the_caller(pair):
    a, b = pair
    with pytest.raises(NotDelivered, match="node b does not answer say"):
        call(a, "b")

    async def fail(text):
        raise RequestError("No.", 409) if text == "refuse" else KeyError(text)

    answer(b, fail)
    for text, status, message in ("refuse", 409, "No."), ("bug", 500, "Node b failed with KeyE"):
        with pytest.raises(RequestError, match=message) as raised:
            call(a, "b", text)
        assert raised.value.status == status


def test_an_answer_of_another_shape_is_a_failed_call(pair):
    a, b = pair
    answer(b, lambda _: asyncio.sleep(0, 5))
    with pytest.raises(NoAnswer, match="node b gave an answer that this version cannot read"):
        call(a, "b")


def test_a_call_without_an_answer_is_not_made_again_and_ends_with_the_lease(cluster, pair):
    a, b = pair
    heard = answer(b, lambda _: asyncio.Event().wait())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(call, a, "b", "one", None)
        eventually(lambda: heard)
        with pytest.raises(NoAnswer, match="node b did not answer in time"):
            call(a, "b", "two", 0.05)
        eventually(lambda: len(heard) == 2)
        cluster.cut_off(b)
        with pytest.raises(NoAnswer, match="node b has left the cluster"):
            waiting.result(PATIENCE)
    assert heard == ["one", "two"]


def test_a_frozen_node_that_was_not_yet_called_never_gets_the_call(pair):
    a, b = pair
    heard, thaw = answer(b), threading.Event()
    b.node.calls.call(thaw.wait)
    try:
        with pytest.raises(NotDelivered, match="did not answer in time"):
            call(a, "b", "early", 0.05)
    finally:
        thaw.set()
    call(a, "b", "late")
    assert heard == ["late"]


def test_a_node_in_doubt_takes_no_call(pair):
    a, b = pair
    heard = answer(b)
    b.link.is_cut = True
    b.node.run(lambda: asyncio.sleep(0.01))
    b.node.lease.valid_until = 0
    with pytest.raises(NotDelivered, match="node b is in doubt of its lease"):
        call(a, "b")
    assert not heard


def test_a_call_is_not_taken_by_another_node_at_that_port(cluster, pair):
    a, _ = pair
    heard = answer(cluster.add(echo_app(), "c"))
    moved = msgspec.structs.replace(member(a, "b"), url=member(a, "c").url)
    with pytest.raises(NotDelivered, match="node b is not what answers at tcp://"):
        call(a, moved)
    assert not heard


def test_only_a_holder_of_the_secret_gets_in_and_no_message_counts_twice(cluster, pair):
    a, b = pair
    heard, to = answer(b), member(a, "b")
    (secret,) = cluster.store.run(lambda memory: memory.read("secret"))

    async def visit(secret):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(to.url).port)
        written, write = [], writer.write
        writer.write = lambda data: (written.append(data), write(data))
        line = SignedConnection(reader, writer)
        try:
            await line.greet(secret, to.lease)
        except AuthenticationError:
            await line.send(b"")  # It goes on regardless.
        else:
            await line.send(b'[1, "say", "once"]')
            await line.receive()
            write(written[-1])
        assert await reader.read() == b""
        line.close()
        return b"".join(written)

    asyncio.run(visit(b"a guess"))
    assert secret.value not in asyncio.run(visit(secret.value))
    assert heard == ["once"]


def test_tls_is_used_and_never_given_up(cluster, node_tls):
    a, b = (cluster.add(echo_app(), name, **node_tls) for name in "ab")
    plain = cluster.add(echo_app(), "plain")
    answer(b)
    heard = answer(plain)
    assert member(a, "b").url.startswith("tls://")
    assert call(a, "b") == "HELLO"
    with pytest.raises(NotDelivered, match="node plain has no TLS"):
        call(a, "plain")
    with pytest.raises(NotDelivered, match="node b has TLS"):
        call(plain, "b")
    disguised = msgspec.structs.replace(member(plain, "b"), url="tcp" + member(a, "b").url[3:])
    with pytest.raises(NotDelivered):
        call(plain, disguised)
    assert not heard


def test_a_renewed_certificate_is_taken_up(cluster, node_tls, tmp_path, monkeypatch):
    monkeypatch.setattr("bucketwheel.server.cluster.rpc.server.REFRESH_SECONDS", 0.01)
    port = urlsplit(cluster.add(echo_app(), **node_tls).node.lease.me.url).port

    def subject():
        with (
            socket.create_connection(("127.0.0.1", port)) as plain,
            client_context().wrap_socket(plain, server_hostname="127.0.0.1") as tls,
        ):
            return str(tls.getpeercert()["subject"])

    assert "renewed" not in subject()
    write_server_files(tmp_path, common_name="renewed")
    eventually(lambda: "renewed" in subject())


def test_a_certificate_must_name_the_advertised_address(cluster, node_tls):
    a = cluster.add(echo_app(), "a", **node_tls)
    answer(cluster.add(echo_app(), "b", node_host="127.0.0.2", **node_tls, **ETCD))
    with pytest.raises(NotDelivered, match=r"certificate that does not pass: .*127\.0\.0\.2"):
        call(a, "b")


@pytest.mark.parametrize(
    ("wrong", "advice"),
    [
        ({"node_tls_ca": None}, "needs both"),
        ({"node_tls_ca": __file__}, "no whole certificate in PEM form. Check --node-tls-ca"),
        ({"node_tls_key": "missing.pem"}, "Check --node-tls-key"),
        ({"node_advertise": "0.0.0.0"}, "Give --node-advertise"),
    ],
)
def test_a_listener_that_cannot_work_is_refused_at_the_start(cluster, node_tls, wrong, advice):
    with pytest.raises(StartupError, match=advice):
        cluster.add(echo_app(), **node_tls | ETCD | wrong)


def test_loopback_is_never_called_from_another_machine(cluster, monkeypatch, caplog):
    heard = answer(cluster.add(echo_app(), "a"))
    monkeypatch.setattr(server, "this_machine", lambda: "another")
    with pytest.raises(StartupError, match=r"Node a is on another machine.*--node-host"):
        cluster.add(echo_app(), "b")
    c = cluster.add(echo_app(), "c", node_advertise="c.invalid", **ETCD)
    with pytest.raises(NotDelivered, match=r"node a is on another machine.*--node-host"):
        call(c, "a")
    assert "c.invalid is advertised, but only loopback is listened on" in caplog.text
    assert not heard


def test_only_a_worker_moves_on_from_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        alone = server.open_node_listener(Settings(node_port=port, **ETCD))
        with pytest.raises(StartupError, match="for other nodes: Address already in use"), alone:
            pass
        with server.open_node_listener(Settings(node_port=port, processes=8, **ETCD)) as opened:
            assert port < urlsplit(opened.url).port < port + 16


def test_without_etcd_a_node_keeps_to_loopback(cluster):
    a = cluster.add(echo_app(), node_host="127.0.0.2", node_advertise="a.invalid")
    assert a.node.lease.me.url.startswith("tcp://127.0.0.1:")
