"""What coordination.py promises, of every back end."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager
from functools import partial

import pytest

from bucketwheel.server.cluster.store import (
    MAX_TRANSACTION_BYTES,
    MAX_TRANSACTION_KEYS,
    Delete,
    Entry,
    LeaseGone,
    Put,
    Transaction,
    etcd,
    memory,
)
from bucketwheel.server.settings import Settings
from bucketwheel.server.supervisor import store as supervisors
from support.coordinating import Copy, change, on_a_loop, put, values
from support.etcd import Etcd

LONG = 600  # A lease that no test outlasts.


@asynccontextmanager
async def over_a_socket(folder=None):
    ours, theirs = socket.socketpair()
    async with memory.connect(folder) as served:
        serving = asyncio.create_task(supervisors.serve(served, ours))
        async with supervisors.connect(theirs) as remote:
            yield remote
        await serving


@pytest.fixture(params=["memory", "socket", "etcd"])
def backend(request):
    return request.param


@pytest.fixture
def connect(backend, request):
    if backend == "etcd":
        return partial(etcd.connect, Settings(**request.getfixturevalue("etcd")))
    return partial(memory.connect if backend == "memory" else over_a_socket, None)


@on_a_loop
async def test_a_key_remembers_when_it_was_made_and_last_changed(connect):
    async with connect() as store:
        assert await store.read("") == []
        made = await put(store, "key", b"one")
        changed = await put(store, "key", b"two")
        assert await store.read("key") == [Entry("key", b"two", made, changed)]
        deleted = await change(store, Delete("key"))
        again = await put(store, "key")
        assert 0 < made < changed < deleted < again
        assert await store.read("key") == [Entry("key", b"", again, again)]


@on_a_loop
async def test_any_text_is_a_key_and_any_bytes_a_value(connect):
    keys = ["", "\0", "\n", " ", '"', "../up", "/", "a", "a\0", "é", "\uffff", "\U0010ffff"]
    async with connect() as store:
        await change(store, *(Put(key, bytes(range(256))) for key in reversed(keys)))
        assert list((await values(store)).items()) == [(key, bytes(range(256))) for key in keys]
        for key in keys:
            assert list(await values(store, key)) == [k for k in keys if k.startswith(key)]


@on_a_loop
async def test_a_transaction_happens_only_if_all_that_it_expects_holds(connect):
    async with connect() as store:
        at = await put(store, "there")
        expectations = {
            "as it is": {"there": at, "absent": 0},
            "earlier": {"there": at - 1},
            "later": {"there": at + 1},
            "not there": {"there": 0},
            "half right": {"there": at, "absent": at},
            "nothing": {},
        }
        transactions = [
            Transaction(expect, [Put(f"did/{name}", b"")]) for name, expect in expectations.items()
        ]
        first, *failed, last = await store.transact(transactions)
        assert failed == [None] * 4
        done = await store.read("did/")
        assert [each.key for each in done] == ["did/as it is", "did/nothing"]
        assert at < done[0].modified <= first and at < done[1].modified <= last


@on_a_loop
async def test_a_transaction_may_change_nothing(connect):
    async with connect() as store:
        assert await store.transact([]) == []
        at = await put(store, "key")
        held, failed, idle = await store.transact(
            [
                Transaction({"key": at}, []),
                Transaction({"key": 0}, []),
                Transaction({}, [Delete("absent")]),
            ]
        )
        assert failed is None and held >= at and idle >= at


@on_a_loop
async def test_of_many_who_race_for_a_key_one_wins(connect):
    async with connect() as store:
        transactions = [
            Transaction({"key": 0}, [Put("key", b"%d" % number)]) for number in range(50)
        ]
        results = await asyncio.gather(
            *(store.transact([transaction]) for transaction in transactions)
        )
        (winner,) = [number for number, (revision,) in enumerate(results) if revision]
        assert await values(store) == {"key": b"%d" % winner}


@on_a_loop
async def test_a_deletion_takes_one_key_or_all_that_start_so(connect):
    async with connect() as store:
        await change(store, *(Put(key, b"") for key in ["a", "a/", "a/1", "a0", "b", "b/1"]))
        await change(store, Delete("a/", is_prefix=True), Delete("b"))
        assert list(await values(store)) == ["a", "a0", "b/1"]


@on_a_loop
async def test_transactions_of_every_width_are_batched(connect):
    widths = (
        [1] * 130 + [MAX_TRANSACTION_KEYS] * 30 + [2] * 130 + [27, 28, 29, MAX_TRANSACTION_KEYS, 1]
    )
    groups = [[f"{number}/{n}" for n in range(width)] for number, width in enumerate(widths)]
    transactions = [
        Transaction(dict.fromkeys(keys, int(number % 3 == 0)), [Put(key, b"") for key in keys])
        for number, keys in enumerate(groups)
    ]
    async with connect() as store:
        results = await store.transact(transactions)
        assert [each is None for each in results] == [n % 3 == 0 for n in range(len(transactions))]
        kept = [key for number, keys in enumerate(groups) if number % 3 for key in keys]
        assert list(await values(store)) == sorted(kept)


@on_a_loop
async def test_the_largest_transactions_are_batched_read_and_watched(connect):
    largest = {str(number): bytes([number]) * (MAX_TRANSACTION_BYTES - 1) for number in range(5)}
    async with connect() as store, Copy(store) as copy:
        revisions = await store.transact(
            [Transaction({}, [Put(*item)]) for item in largest.items()]
        )
        assert await values(store) == largest
        await copy.reach(max(revisions))
        assert dict(copy.changes) == largest


@pytest.mark.parametrize(
    "transaction",
    [
        Transaction(dict.fromkeys(map(str, range(MAX_TRANSACTION_KEYS + 1)), 0), []),
        Transaction({}, [Put(str(number), b"") for number in range(MAX_TRANSACTION_KEYS + 1)]),
        Transaction({}, [Put("k", bytes(MAX_TRANSACTION_BYTES))]),
    ],
    ids=["expected", "changed", "bytes"],
)
@on_a_loop
async def test_a_transaction_past_the_limits_stops_the_call_before_any_is_tried(
    connect, transaction
):
    async with connect() as store:
        with pytest.raises(ValueError, match="a transaction may"):
            await store.transact(
                [*(Transaction({}, [Put(f"ok/{n}", b"")]) for n in range(200)), transaction]
            )
        assert await store.read("") == []


@pytest.mark.slow
@on_a_loop
async def test_ten_thousand_claims_are_made_watched_and_end_with_their_lease(connect):
    keys = [f"device/{number:05}" for number in range(10_000)]
    async with connect() as store, Copy(store, "device/") as copy:
        lease = await store.grant(LONG)
        revisions = await store.transact(
            [Transaction({key: 0}, [Put(key, b"me", lease)]) for key in keys]
        )
        await copy.reach(max(revisions))
        entries = await store.read("device/")
        assert [entry.key for entry in entries] == keys
        assert copy.entries == {entry.key: entry for entry in entries}
        await store.revoke(lease)
        await copy.step()
        assert copy.entries == {}


@on_a_loop
async def test_a_long_read_is_of_one_revision(connect):
    async def change_both_ends():
        for number in range(1, 1_000_000):
            await change(store, Put("a", b"%d" % number), Put("z", b"%d" % number))
            await asyncio.sleep(0)

    async with connect() as store:
        await store.transact([Transaction({}, [Put(f"m{number}", b"")]) for number in range(500)])
        changing = asyncio.create_task(change_both_ends())
        seen = set()
        while len(seen) < 10:
            found = await values(store)
            assert found.get("a") == found.get("z")
            seen.add(found.get("a"))
            await asyncio.sleep(0)
        changing.cancel()


@on_a_loop
async def test_a_revoked_lease_takes_the_keys_that_are_still_its_own(connect):
    async with connect() as store:
        lease, other = await store.grant(LONG), await store.grant(LONG)
        await change(store, *(Put(key, b"", lease) for key in ["kept", "freed", "passed on"]))
        await change(store, Put("freed", b""), Put("passed on", b"", other))
        await store.renew(lease)
        await store.revoke(lease)
        assert list(await values(store)) == ["freed", "passed on"]
        await store.revoke(other)
        assert list(await values(store)) == ["freed"]


@on_a_loop
async def test_a_lease_that_has_ended_is_of_no_more_use(connect):
    async with connect() as store:
        lease = await store.grant(LONG)
        await store.revoke(lease)
        await store.revoke(lease)
        with pytest.raises(LeaseGone):
            await store.renew(lease)
        with pytest.raises(LeaseGone):
            await change(store, Put("free", b""), Put("leased", b"", lease))
        assert await store.transact([Transaction({"absent": 1}, [Put("leased", b"", lease)])]) == [
            None
        ]
        assert await store.read("") == []


@pytest.mark.slow
@on_a_loop
async def test_a_lease_runs_out_no_sooner_than_its_last_renewal_promised(connect):
    async with connect() as store, Copy(store) as copy:
        lease = await store.grant(2)
        await copy.reach(await put(store, "key", lease=lease))
        await asyncio.sleep(0.7)  # More than etcd is late by, so a renewal that did nothing shows.
        renewed_at = time.monotonic()
        await store.renew(lease)
        await copy.step()
        assert time.monotonic() - renewed_at > 1.99  # uvloop's timers count whole milliseconds.
        assert copy.entries == {}
        with pytest.raises(LeaseGone):
            await store.renew(lease)


@on_a_loop
async def test_a_watch_gives_a_snapshot_and_then_each_change_under_its_prefix(connect):
    async with connect() as store:
        at = await change(store, Put("in/old", b"0"), Put("out", b""))
        async with Copy(store, "in/") as copy, Copy(store, "none/") as empty:
            assert copy.entries == {"in/old": Entry("in/old", b"0", at, at)}
            assert copy.revision >= at and empty.updates[0].is_snapshot and not empty.entries
            await put(store, "in/new", b"1")
            await put(store, "in0")
            await put(store, "in/new", b"2")
            await change(store, Delete("in/old"), Delete("in/never"))
            await copy.reach(await put(store, "in/old", b"3"))
            assert copy.changes == [
                ("in/new", b"1"),
                ("in/new", b"2"),
                ("in/old", None),
                ("in/old", b"3"),
            ]
            assert copy.snapshots == 1
            assert sorted(copy.entries.values(), key=lambda e: e.key) == await store.read("in/")


@on_a_loop
async def test_a_watch_never_shows_half_a_transaction(connect):
    async with connect() as store, Copy(store) as copy:
        for number in range(20):
            last = await change(store, *(Put(str(key), b"%d" % number) for key in range(50)))
        while copy.revision < last:
            await copy.step()
            assert len(copy.entries) == 50
            assert len({entry.value for entry in copy.entries.values()}) == 1


@on_a_loop
async def test_a_watch_that_is_cancelled_leaves_the_rest_working(connect):
    async with connect() as store, Copy(store) as kept, Copy(store) as dropped:
        waiting = asyncio.create_task(dropped.step())
        await store.read("")
        waiting.cancel()
        await kept.reach(await put(store, "key", b"1"))
        assert kept.changes == [("key", b"1")]


@on_a_loop
async def test_revisions_keep_rising_across_a_restart(backend, tmp_path):
    async def revision(connection):
        async with connection as store:
            return await put(store, "key")

    if backend == "etcd":
        with Etcd(tmp_path) as running:
            settings = Settings(**running.settings())
            before = await revision(etcd.connect(settings))
            running.members[0].kill()
            running.members[0].start()
            assert await revision(etcd.connect(settings)) > before
    else:
        connect = memory.connect if backend == "memory" else over_a_socket
        before = await revision(connect(tmp_path))
        assert await revision(connect(tmp_path)) > before
