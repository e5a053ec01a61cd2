"""What only etcd has: members that fail, history that is compacted, certificates and users."""

import asyncio
import re
import shutil
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import pytest
import trustme
from aiohttp import web

from bucketwheel.server.cluster.store import (
    Delete,
    LeaseGone,
    Put,
    StoreRefused,
    Transaction,
    Unreachable,
)
from bucketwheel.server.cluster.store import etcd as backend
from bucketwheel.server.cluster.store.etcd import failover
from bucketwheel.server.errors import SettingError, StartupError
from bucketwheel.server.settings import Settings
from support import certificates
from support.coordinating import Copy, change, on_a_loop, put, values
from support.etcd import PASSWORD, USER, Etcd, encoded, has_lease_faults
from support.relay import Relay
from support.waiting import PATIENCE

LONG = 600


def connect(settings, **changes):
    return backend.connect(Settings(**settings | changes))


async def refusal(settings, **changes):
    with pytest.raises(StartupError) as caught:
        async with connect(settings, **changes):
            pass
    return str(caught.value)


async def surely_put(store, key, value=b""):
    """As a caller must while members fail: a transaction under way has no known outcome."""
    async with asyncio.timeout(PATIENCE):
        while True:
            with suppress(Unreachable):
                return await put(store, key, value)


def waiting(monkeypatch, moment=0.05, member=0.2, call=PATIENCE, check=0.02):
    """Shorten the waits that a test sits through."""
    timeouts = failover.EtcdTimeouts(moment, member, call)
    monkeypatch.setattr(failover.EtcdTimeouts, "for_lease", lambda _: timeouts)
    monkeypatch.setattr(failover, "CHECK_SECONDS", check)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("guarded"), tls=True, auth=True) as running:
        yield running


@pytest.fixture
def relay(shared_etcd):
    with Relay(shared_etcd.urls[0]) as relay:
        yield relay


@pytest.fixture
def dead_urls():
    """Ports that are ours, and on which nothing listens."""
    with socket.socket() as one, socket.socket() as two:
        for each in (one, two):
            each.bind(("127.0.0.1", 0))
        yield [f"http://127.0.0.1:{each.getsockname()[1]}" for each in (one, two)]


class Scripted:
    """Stands in for a member, to give answers that a real one gives only in a rare race."""

    def __init__(self):
        self.calls = []
        self.cluster, self.term, self.release = 1, 1, "3.6.9"
        self.scripts = {}  # For a path, what its next calls get: a function of the usual answer.

    @asynccontextmanager
    async def running(self):
        runner = web.ServerRunner(web.Server(self._answer), shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _answer(self, request):
        if request.path == "/version":
            return web.json_response({"etcdserver": self.release})
        self.calls.append(path := request.path.removeprefix("/v3/"))
        await request.read()
        answer = {"header": {"cluster_id": self.cluster, "revision": 7, "raft_term": self.term}}
        script = self.scripts.get(path)
        if script and (response := await script.pop(0)(request, answer)) is not None:
            return response
        if path == "lease/keepalive":
            line = web.json_response({"result": {"ID": "1", "TTL": "10"} | answer}).text
            return web.Response(text=f"{line}\n")
        return web.json_response(answer | {"responses": [{"response_txn": {"succeeded": True}}]})


def saying(message, status=503):
    async def say(request, answer):
        return web.json_response({"message": message}, status=status)

    return say


async def hanging_up(request, answer):
    request.transport.close()


async def silence(request, answer):
    await asyncio.Event().wait()


# Settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"etcd": "http://a:1,https://b:1"}, "mixes http and https"),
        ({"etcd_ca": "f"}, "--etcd-ca needs --etcd with https://"),
        ({"etcd": "a:1", "etcd_ca": "f"}, "--etcd-ca needs --etcd with https://"),
        ({"etcd": "a:1", "etcd_cert": "f"}, "--etcd-cert needs --etcd with https://"),
        ({"etcd": "https://a:1", "etcd_key": "f"}, "--etcd-key needs --etcd-cert"),
        ({"etcd": "a:1", "etcd_user": "me"}, "--etcd-user needs --etcd-password-file"),
        ({"etcd": "a:1", "etcd_password_file": "f"}, "--etcd-password-file needs --etcd-user"),
        ({"etcd_user": "me", "etcd_password_file": "f"}, "--etcd-user needs --etcd,"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        Settings(**settings)


def test_a_server_without_etcd_does_not_import_it():
    code = "import sys, bucketwheel.server.server; sys.exit('aiohttp' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


# Starting


@on_a_loop
async def test_clusters_that_share_an_etcd_see_only_their_own_keys(shared_etcd, etcd):
    prefix = etcd["etcd_prefix"]
    async with connect(etcd) as ours, connect(etcd, etcd_prefix=f"{prefix}0") as theirs:
        await put(ours, "key", b"ours")
        stored = shared_etcd.call("kv/range", key=encoded(f"/{prefix}/key"))
        assert stored["kvs"][0]["value"] == encoded("ours")
        await change(theirs, Delete("", is_prefix=True))
        await put(theirs, "key", b"theirs")
        assert await values(ours) == {"key": b"ours"}


@on_a_loop
async def test_with_no_member_listening_it_is_unreachable(dead_urls):
    with pytest.raises(Unreachable) as caught:
        async with connect({"etcd": dead_urls}):
            pass
    for url in dead_urls:
        assert f"{url}: Connection refused" in str(caught.value)


@on_a_loop
async def test_the_peer_port_is_not_taken_for_the_clients(shared_etcd):
    assert "names client URLs" in await refusal({"etcd": shared_etcd.members[0].peer_url})


@pytest.mark.parametrize(
    "response",
    [
        {"text": "<html>"},
        {"text": "{}"},
        {"status": 307, "headers": {"Location": "/elsewhere"}},
    ],
)
@on_a_loop
async def test_some_other_server_is_not_taken_for_etcd(response):
    async def respond(request, answer):
        return web.Response(**response)

    async with Scripted().running() as other:
        other.scripts["kv/range"] = [respond] * 100
        assert "does not answer as etcd does" in await refusal({"etcd": other.url})
        assert set(other.calls) == {"kv/range"}


@on_a_loop
async def test_members_of_two_etcds_are_refused(etcd, monkeypatch):
    waiting(monkeypatch, member=PATIENCE)
    async with Scripted().running() as other:
        assert "of another etcd" in await refusal(etcd, etcd=[etcd["etcd"], other.url])


@on_a_loop
async def test_a_member_that_is_down_does_not_stop_the_start(etcd, dead_urls, caplog):
    async with connect(etcd, etcd=[dead_urls[0], etcd["etcd"]]) as store:
        assert await put(store, "key")
    assert f"cannot be used for now: cannot connect to etcd at {dead_urls[0]}" in caplog.text


@pytest.mark.slow
@on_a_loop
async def test_a_learner_that_is_listed_first_is_passed_over(tmp_path):
    with Etcd(tmp_path) as running:
        urls = [running.add_learner().url, *running.urls]
        async with connect(running.settings(), etcd=urls) as store, Copy(store) as copy:
            lease = await store.grant(LONG)
            await store.renew(lease)
            await copy.reach(await put(store, "key", lease=lease))


@pytest.mark.parametrize("message", ["rpc not supported for learner", "not capable"])
@on_a_loop
async def test_so_is_one_that_says_it_with_the_status_of_etcd_3_6(message):
    async with Scripted().running() as learner, Scripted().running() as voter:
        for path in "kv/range", "kv/txn":
            learner.scripts[path] = [saying(f"etcdserver: {message}", 400)] * 100
        async with connect({"etcd": [learner.url, voter.url]}) as store:
            assert await put(store, "key") == 7


@on_a_loop
async def test_the_release_of_a_real_etcd_is_read_over_tls_with_users_on(guarded):
    async with connect(guarded.settings()) as store:
        assert store.may_end_leases_early == has_lease_faults()


@on_a_loop
async def test_one_member_that_is_old_or_down_is_enough_to_distrust_leases(dead_urls, monkeypatch):
    async def distrusts(*urls):
        async with connect({"etcd": urls}) as store:
            return store.may_end_leases_early

    waiting(monkeypatch, member=PATIENCE)
    async with Scripted().running() as one, Scripted().running() as two:
        assert not await distrusts(one.url, two.url)
        assert await distrusts(one.url, two.url, dead_urls[0])
        two.release = "3.5.16"
        assert await distrusts(one.url, two.url)


# Certificates and users


@on_a_loop
async def test_a_user_with_only_the_prefix_can_do_everything_over_tls(guarded):
    async with connect(guarded.settings()) as store, Copy(store, "all/") as copy:
        lease = await store.grant(LONG)
        await copy.reach(await put(store, "all/key", b"1", lease))
        await store.renew(lease)
        assert await values(store, "all/") == {"all/key": b"1"}
        await store.revoke(lease)
        await copy.step()
        assert copy.changes == [("all/key", b"1"), ("all/key", None)]


@on_a_loop
async def test_each_fault_in_getting_in_is_named(guarded, etcd, tmp_path, monkeypatch, caplog):
    def file(data):
        path = tmp_path / f"file-{len(list(tmp_path.iterdir()))}"
        path.write_bytes(data)
        return path

    def issued(authority, **names):
        pem = authority.issue_cert("node.example", **names).private_key_and_cert_chain_pem
        return {"etcd_cert": file(pem.bytes()), "etcd_key": None}

    stranger = trustme.CA()
    faults = [
        ({"etcd_password_file": file(b"wrong horse")}, "failed.*Check --etcd-user"),
        ({"etcd_user": None, "etcd_password_file": None}, "Give --etcd-user"),
        ({"etcd_prefix": "other"}, "grant-permission ROLE --prefix=true readwrite /other/"),
        ({"etcd_password_file": tmp_path / "absent"}, "No such file.*--etcd-password-file"),
        ({"etcd_password_file": file(b"\n")}, "must hold the password alone"),
        ({"etcd_password_file": file(PASSWORD.encode("utf-16"))}, "is not UTF-8"),
        ({"etcd_ca": None}, "Cannot trust etcd.*--etcd-ca"),
        ({"etcd_ca": file(stranger.cert_pem.bytes())}, "Cannot trust etcd.*--etcd-ca"),
        ({"etcd_ca": tmp_path / "absent"}, "No such file.*--etcd-ca"),
        ({"etcd_cert": file(b"junk")}, "no whole certificate in PEM.*--etcd-cert"),
        (
            {"etcd_key": file(stranger.private_key_pem.bytes())},
            "not that of the first cert.*--etcd-key",
        ),
        (issued(certificates.authority(), common_name="node"), "no common name"),
    ]
    for changes, message in faults:
        said = await refusal(guarded.settings(), **changes)
        assert re.search(message, said), said
        assert "horse" not in said + caplog.text

    plain = {"etcd": guarded.urls[0].replace("https", "http")}
    hang_ups = [
        (guarded.settings() | {"etcd_cert": None, "etcd_key": None}, "give --etcd-cert"),
        (guarded.settings() | issued(stranger), "etcd's --trusted-ca-file"),
        (plain, "speaks TLS. Begin the URLs in --etcd with https://"),
        ({"etcd": etcd["etcd"].replace("http", "https")}, "does not speak TLS"),
    ]
    waiting(monkeypatch, call=0.05)
    monkeypatch.setattr(backend, "DIAGNOSIS_SECONDS", PATIENCE)
    for settings, message in hang_ups:
        assert message in await refusal(settings)


@on_a_loop
async def test_a_user_who_may_only_read_is_refused_at_the_start(guarded):
    prefix = {"key": encoded("/seen/"), "range_end": encoded("/seen0")}
    guarded.call("auth/role/grant", name=USER, perm={"permType": "READ", **prefix})
    assert "readwrite /seen/" in await refusal(guarded.settings(), etcd_prefix="seen")


@pytest.mark.parametrize("saved", ["{}", "\ufeff{}\r\n", "\n{}\n\n"])
@on_a_loop
async def test_the_password_may_be_saved_by_any_editor(guarded, tmp_path, saved):
    (tmp_path / "password").write_bytes(saved.format(PASSWORD).encode())
    async with connect(guarded.settings(), etcd_password_file=tmp_path / "password") as store:
        assert await put(store, "key")


@on_a_loop
async def test_every_call_and_a_watch_log_in_again_when_the_token_ends(guarded, monkeypatch):
    def end_tokens():
        guarded.call("auth/user/changepw", name=USER, password=PASSWORD)

    waiting(monkeypatch, PATIENCE, PATIENCE, check=LONG)  # Or the check might log in first.
    async with connect(guarded.settings()) as store, Copy(store, "again/") as copy:
        end_tokens()
        lease = await store.grant(LONG)
        end_tokens()
        await store.renew(lease)
        end_tokens()
        revision = await put(store, "again/key", b"1", lease)
        end_tokens()
        assert await values(store, "again/") == {"again/key": b"1"}
        end_tokens()
        await copy.reach(revision)  # Only now does it open its stream.
        assert (copy.snapshots, copy.changes) == (1, [("again/key", b"1")])
        end_tokens()
        await store.revoke(lease)
        assert await values(store, "again/") == {}


@on_a_loop
async def test_a_changed_password_is_refused_until_its_file_is_changed_too(guarded, tmp_path):
    saved = shutil.copy(guarded.settings()["etcd_password_file"], tmp_path / "password")
    async with connect(guarded.settings(), etcd_password_file=saved) as store:
        guarded.call("auth/user/changepw", name=USER, password="new")
        try:
            with pytest.raises(StoreRefused, match="--etcd-password-file"):
                await put(store, "key")
            saved.write_text("new")
            assert await put(store, "key")
        finally:
            guarded.call("auth/user/changepw", name=USER, password=PASSWORD)


@on_a_loop
async def test_changed_tls_files_are_used_once_they_load(guarded, tmp_path, caplog):
    saved = shutil.copy(guarded.settings()["etcd_ca"], tmp_path / "ca.pem")
    async with connect(guarded.settings(), etcd_ca=saved) as store:
        saved.write_text("half written")
        assert await put(store, "key")
        assert "the old stay in use" in caplog.text
        trustme.CA().cert_pem.write_to_path(saved)
        with pytest.raises(StoreRefused, match="Cannot trust"):
            await store.read("")


@on_a_loop
async def test_a_user_may_be_given_before_etcd_asks_for_one(etcd, tmp_path, caplog):
    (tmp_path / "password").write_text(PASSWORD)
    async with connect(etcd, etcd_user=USER, etcd_password_file=tmp_path / "password") as store:
        assert await put(store, "key")
    assert "authentication off" in caplog.text


# What is sent again, and what is believed


@on_a_loop
async def test_a_transaction_that_was_turned_away_is_sent_again():
    async with Scripted().running() as member, connect({"etcd": member.url}) as store:
        member.scripts["kv/txn"] = [saying("etcdserver: no leader")]
        assert await put(store, "key") == 7


@pytest.mark.parametrize("script", [saying("etcdserver: request timed out"), hanging_up])
@on_a_loop
async def test_a_transaction_that_may_have_been_made_is_never_sent_again(script):
    async with (
        Scripted().running() as one,
        Scripted().running() as two,
        connect({"etcd": [one.url, two.url]}) as store,
    ):
        for member in (one, two):
            member.calls.clear()
            member.scripts["kv/txn"] = [script]
        with pytest.raises(Unreachable):
            await put(store, "key")
        assert (one.calls + two.calls).count("kv/txn") == 1


@on_a_loop
async def test_a_transaction_that_a_change_of_leader_swallowed_is_given_up_early(monkeypatch):
    async def elect(request, answer):
        member.term += 1
        await silence(request, answer)

    waiting(monkeypatch, call=LONG)
    async with Scripted().running() as member, connect({"etcd": member.url}) as store:
        member.scripts["kv/txn"] = [elect]
        with pytest.raises(Unreachable):
            await asyncio.wait_for(put(store, "key"), PATIENCE)


@on_a_loop
async def test_a_renewal_by_a_leader_that_was_replaced_is_not_believed():
    async def by_the_old_leader(request, answer):
        member.term += 1

    async def by_the_new(request, answer):
        answer["TTL"] = 0

    async with Scripted().running() as member, connect({"etcd": member.url}) as store:
        member.scripts["lease/keepalive"] = [by_the_old_leader, *[by_the_new] * 100]
        with pytest.raises(LeaseGone):
            await store.renew(1)


@on_a_loop
async def test_a_renewal_by_a_member_without_a_majority_is_not_believed():
    async def ended(request, answer):
        answer["TTL"] = 0

    async with (
        Scripted().running() as alone,
        Scripted().running() as other,
        connect({"etcd": [alone.url, other.url]}) as store,
    ):
        alone.scripts["kv/range"] = [saying("etcdserver: request timed out")] * 100
        other.scripts["lease/keepalive"] = [ended] * 100
        with pytest.raises(LeaseGone):
            await store.renew(1)


@on_a_loop
async def test_a_renewal_does_not_wait_for_transactions():
    async with Scripted().running() as member, connect({"etcd": member.url}) as store:
        member.scripts["kv/txn"] = [silence] * 200
        transactions = [asyncio.create_task(put(store, str(number))) for number in range(200)]
        await store.renew(1)
        assert not any(transaction.done() for transaction in transactions)
        for transaction in transactions:
            transaction.cancel()


# Breaks


@on_a_loop
async def test_calls_and_a_watch_leave_a_member_that_has_gone_silent(etcd, relay, monkeypatch):
    waiting(monkeypatch)
    async with connect(etcd, etcd=[relay.url, etcd["etcd"]]) as store, Copy(store) as copy:
        lease = await store.grant(LONG)
        await copy.reach(await surely_put(store, "before"))
        relay.cut()
        await store.renew(lease)
        await copy.reach(await surely_put(store, "after"))
        assert (copy.snapshots, list(copy.entries)) == (1, ["before", "after"])


@pytest.mark.parametrize("fault", [Relay.cut, Relay.forget])
@on_a_loop
async def test_a_watch_alone_notices_silence_and_misses_nothing(etcd, relay, monkeypatch, fault):
    async with connect(etcd) as writer:
        waiting(monkeypatch, check=0.3)  # So that the fault comes before the first check.
        urls = [relay.url, etcd["etcd"]] if fault is Relay.cut else [relay.url]
        async with connect(etcd, etcd=urls) as store, Copy(store) as copy:
            await copy.reach(await put(writer, "key", b"1"))
            fault(relay)
            await put(writer, "key", b"2")
            await copy.reach(await change(writer, Delete("key")))
            assert copy.changes == [("key", b"1"), ("key", b"2"), ("key", None)]


@on_a_loop
async def test_no_call_waits_for_ever_and_all_work_again_afterwards(etcd, relay, monkeypatch):
    async with connect(etcd, etcd=relay.url) as store:
        lease = await store.grant(LONG)
        timeouts = store._etcd.timeouts
        store._etcd.timeouts = failover.EtcdTimeouts(0.05, 0.1, 0.2)
        relay.cut()
        calls = [store.grant(2), store.renew(lease), store.revoke(1), store.read("")]
        errors = await asyncio.gather(*calls, put(store, "key"), return_exceptions=True)
        assert [type(error) for error in errors] == [Unreachable] * 5
        store._etcd.timeouts = timeouts
        relay.mend()
        await store.renew(lease)


@pytest.mark.parametrize("later_changes", [0, 3])
@on_a_loop
async def test_a_watch_that_compaction_overtook_gives_a_new_snapshot(tmp_path, later_changes):
    """With none, the history is compacted to the very revision that the watch needs next."""
    with Etcd(tmp_path) as running:
        async with connect(running.settings()) as store:
            await change(store, Put("doomed", b""), Put("kept", b""))
            async with Copy(store) as copy:
                revision = await change(store, Delete("doomed"))
                for _ in range(later_changes):
                    revision = await put(store, "kept")
                running.call("kv/compaction", revision=revision, physical=True)
                await copy.reach(await put(store, "new"))
                assert (copy.snapshots, list(copy.entries)) == (2, ["kept", "new"])
                await copy.reach(await put(store, "newer"))
                assert copy.snapshots == 2


@on_a_loop
async def test_a_read_that_compaction_overtook_starts_again(monkeypatch):
    def page(key, more):
        async def give(request, answer):
            answer |= {"kvs": [{"key": encoded(f"/p/{key}"), "mod_revision": 2}], "more": more}

        return give

    waiting(monkeypatch, moment=PATIENCE, check=LONG)  # Nothing else may take these answers.
    compacted = saying("etcdserver: mvcc: required revision has been compacted", 400)
    async with (
        Scripted().running() as member,
        connect({"etcd": member.url, "etcd_prefix": "p"}) as store,
    ):
        member.scripts["kv/range"] = [page("old", True), compacted, page("new", False)]
        assert list(await values(store)) == ["new"]


@pytest.mark.slow
@on_a_loop
async def test_a_watch_outlives_a_restart_and_even_the_loss_of_etcds_data(tmp_path, caplog):
    with Etcd(tmp_path) as running:
        (member,) = running.members
        async with connect(running.settings()) as store, Copy(store) as copy:
            await copy.reach(await put(store, "before"))
            member.kill()
            member.start()
            await copy.reach(await surely_put(store, "after"))
            assert (copy.snapshots, list(copy.entries)) == (1, ["before", "after"])
            member.kill()
            shutil.rmtree(member.data_dir)
            member.start()
            await copy.step()
            assert (copy.snapshots, copy.entries) == (2, {})
            assert "gone back to an earlier revision" in caplog.text


@on_a_loop
async def test_a_full_store_is_refused_with_advice_and_leases_still_renew(tmp_path):
    with Etcd(tmp_path, flags=["--quota-backend-bytes=1000000"]) as running:
        async with connect(running.settings()) as store:
            lease = await store.grant(LONG)
            with pytest.raises(StoreRefused, match=r"etcd is full.*--auto-compaction-retention"):
                for _ in range(500):
                    await put(store, "key", bytes(100_000))
            await store.renew(lease)
            await change(store, Delete("key"))
            assert await store.read("") == []


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["leader", "follower"])
@pytest.mark.parametrize("fault", ["kill", "freeze", "isolate"])
@on_a_loop
async def test_the_member_in_use_may_fail(tmp_path, victim, fault):
    with Etcd(tmp_path, members=3, isolable=fault == "isolate", election_ms=300) as running:
        leader = running.leader()
        members = sorted(running.members, key=lambda m: (m is leader) != (victim == "leader"))
        urls = [member.url for member in members]
        async with connect(running.settings(), etcd=urls, lease=6) as store, Copy(store) as copy:
            lease = await store.grant(6)
            await copy.reach(await put(store, "held", lease=lease))
            if fault == "isolate":
                running.isolate(members[0])
            else:
                getattr(members[0], fault)()
            writing = asyncio.create_task(surely_put(store, "during"))
            await store.renew(lease)
            assert "held" in await values(store)
            await store.revoke(await store.grant(6))
            await writing
            (revision,) = await store.transact(
                [Transaction({"after": 0}, [Put("after", b"", lease)])]
            )
            await copy.reach(revision)
            assert (copy.snapshots, list(copy.entries)) == (1, ["held", "during", "after"])
