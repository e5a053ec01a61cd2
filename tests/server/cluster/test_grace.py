"""Where the store can end a lease early, the others wait one more lease for what it held.

Leases here last an hour, so a test ends the grace period itself, as a node's timer would.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from bucketwheel.server import LockLost
from bucketwheel.server.cluster.lease import grace_key
from bucketwheel.server.cluster.store import Delete, Put, Transaction
from bucketwheel.server.cluster.store import etcd as etcd_package
from support.coordinating import change, put, values
from support.etcd import has_lease_faults
from support.jobs import counts, ended, fleet_app, numbered
from support.relay import Relay
from support.waiting import PATIENCE, eventually, stays


@pytest.fixture
def add(cluster, gate):
    """add(name) starts a node. The first one leads."""
    cluster.may_end_leases_early = True
    nodes = []

    def add(name, app=None, lease=3600):
        nodes.append(new := cluster.add(app or fleet_app(), name, lease=lease))
        eventually(lambda: nodes[0].node.leader or len(nodes) > 1)
        return new

    yield add
    gate.open()
    for each in nodes:
        each.link.is_cut = each.link.is_behind = False


def end_early(cluster, victim, *witnesses):
    """End its lease without its hearing of that, and return the lease."""
    lease = victim.node.lease.id
    victim.link.is_cut = True
    cluster.store.run(lambda memory: memory.revoke(lease))
    for each in witnesses:
        eventually(lambda each=each: lease not in each.node.members)
    assert victim.node.lease.is_valid
    return lease


def end_grace(cluster, lease):
    cluster.store.run(lambda memory: change(memory, Delete(grace_key(lease))))


def is_free(node, name="door", permits=1):
    with suppress(TimeoutError), node.server.app.semaphore(name, permits, timeout=0):
        return True
    return False


@pytest.fixture
def holding():
    """holding(lock) takes it until the test ends."""
    with suppress(LockLost), ExitStack() as held:
        yield held.enter_context


@pytest.mark.parametrize("joins", ["before", "after"])
def test_a_device_moves_only_after_the_grace_period(cluster, add, joins):
    a = add("a")
    assert a.log_in("meter").ask(b"1") == b"1"
    b = add("b") if joins == "before" else None
    lease = end_early(cluster, a, *filter(None, [b]))
    b = b or add("b")
    moved = b.log_in("meter")
    moved.send_lines(b"2")
    assert b.log_in("another").ask(b"3") == b"3"
    assert stays(lambda: a.server.device("meter").is_held and not b.server.device("meter").is_held)
    end_grace(cluster, lease)
    assert moved.read_line() == b"2"


def test_a_node_resumes_its_own_devices_at_once(cluster, add):
    a = add("a")
    meter = a.log_in("meter")
    assert meter.ask(b"1") == b"1"
    lease = end_early(cluster, a)
    cluster.mend(a)
    eventually(lambda: a.node.lease.id not in (0, lease))
    assert meter.ask(b"2") == b"2"
    assert lease in a.node.grace.ended


def test_a_lock_is_free_only_after_the_grace_period_and_others_at_once(cluster, add, holding):
    a, b = add("a"), add("b")
    token = holding(a.server.app.lock("door"))
    holding(a.server.app.semaphore("modems", 2))

    def wait_for_door():
        with b.server.app.lock("door", timeout=PATIENCE) as token:
            return token

    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(wait_for_door)
        eventually(lambda: len(b.node.locks.rows) == 3)
        lease = end_early(cluster, a, b)
        assert is_free(b, "window") and is_free(b, "modems", 2)
        assert stays(lambda: not waiter.done())
        end_grace(cluster, lease)
        assert waiter.result() > token


def test_a_lock_that_was_released_before_the_end_is_free(cluster, add):
    a, b = add("a"), add("b")
    assert is_free(a)
    eventually(lambda: b.node.cache.revision >= a.node.cache.revision and not b.node.locks.rows)
    end_early(cluster, a, b)
    assert is_free(b)


def test_a_lock_that_was_taken_and_lost_within_one_update_is_not_free(cluster, add):
    a, b = add("a"), add("b")
    a.link.is_cut, lease = True, a.node.lease.id

    async def take_and_lose(memory):  # With no pause in which a watcher could be told.
        await put(memory, a.node.locks.key(f"door/{lease}-1"), b"1", lease)
        await memory.revoke(lease)

    cluster.store.run(take_and_lose)
    assert not is_free(b)
    end_grace(cluster, lease)
    assert is_free(b)


def test_a_node_that_joins_in_a_grace_period_takes_no_lock_and_does_not_lead(cluster, add, holding):
    a = add("a")
    holding(a.server.app.lock("door"))
    lease = end_early(cluster, a)
    b = add("b")
    assert not is_free(b) and stays(lambda: b.node.leader is None)
    end_grace(cluster, lease)
    assert is_free(b) and eventually(lambda: b.node.term)


def test_another_node_leads_only_after_the_grace_period(cluster, add):
    a, b = add("a"), add("b")
    lease = end_early(cluster, a, b)
    assert stays(lambda: a.node.term and b.node.leader is None)
    # As if it had stood before it saw the first leader, and that write had been slow.
    late = Put(b.node.leader_keys.key("leader"), b"%d" % b.node.lease.id, b.node.lease.id)
    cluster.store.run(lambda memory: memory.transact([Transaction({late.key: 0}, [late])]))
    assert eventually(lambda: b.node.leader) and b.node.term is None
    end_grace(cluster, lease)
    eventually(lambda: b.node.term)


@pytest.mark.parametrize("leader_changes", [False, True])
def test_a_partition_is_repeated_only_after_the_grace_period(cluster, add, gate, leader_changes):
    def app_of(name):
        app = fleet_app()
        app.dispatch(lambda _, key, places: (places.on("b") or places)[0])

        @app.job(partitions=numbered, idempotent=True)
        def work(key):
            if name == "b":
                gate.wait()

        return app

    a, b, c = (add(name, app_of(name)) for name in "abc")
    eventually(lambda: all(each.state == "running" for each in a.node.members.values()))
    jobs = c.server.jobs
    id = jobs.submit("work", {"count": 1})["id"]
    gate.expect()
    lease = end_early(cluster, b, a, c)
    if leader_changes:
        a.close()
    assert counts(ended(jobs, jobs.submit("work", {"count": 2})["id"])) == {"succeeded": 2}
    assert stays(lambda: counts(jobs.get(id)) == {"running": 1})
    end_grace(cluster, lease)
    assert counts(ended(jobs, id)) == {"succeeded": 1}


def test_nobody_waits_for_a_node_that_stopped(cluster, add):
    a, b = add("a"), add("b")
    assert a.log_in("meter").ask(b"1") == b"1"
    a.close()
    assert b.log_in("meter").ask(b"2") == b"2"
    eventually(lambda: b.node.term)
    left = cluster.store.run(lambda memory: values(memory, "live/leases/"))
    assert list(left) == [grace_key(b.node.lease.id)]


def test_the_renewal_of_a_lease_that_has_ended_is_not_believed(cluster, add):
    a = add("a", lease=2)
    lease, old = a.node.lease, a.node.lease.id
    a.link.is_behind, a.link.renew = True, lambda _: asyncio.sleep(0)  # Every renewal succeeds.
    cluster.store.run(lambda memory: memory.revoke(old))
    eventually(lambda: lease.id != old)
    a.link.is_behind = False
    eventually(lambda: lease.is_valid)


def test_a_node_of_a_release_with_no_grace_period_shares_the_keys(cluster, add):
    cluster.may_end_leases_early = False  # So it writes the keys that the first release wrote.
    a = add("a")
    assert a.log_in("meter").ask(b"1") == b"1"
    cluster.may_end_leases_early = True
    b = add("b")
    cluster.cut_off(a)
    assert b.log_in("meter").ask(b"2") == b"2"
    assert b'"version":1' in cluster.store.run(lambda memory: values(memory, "format"))["format"]


@pytest.mark.parametrize(
    ("faulty", "fixed"),
    [
        ("3.4.37", "3.4.38"),
        ("3.5.9", "3.5.23"),
        ("3.6.4", "3.6.5"),
        ("3.3.99", "3.7.0-alpha.0"),
        ("", "4.0.0"),
    ],
)
def test_which_releases_of_etcd_need_it(faulty, fixed):
    assert etcd_package.has_lease_faults(faulty) and not etcd_package.has_lease_faults(fixed)


@pytest.mark.slow
def test_on_a_real_etcd_a_lock_outlasts_its_holders_belief_in_the_lease(
    serve, shared_etcd, etcd, holding
):
    """A release without the fault ends a lease early only when told to, so nobody waits there."""
    with Relay(etcd["etcd"]) as relay:
        a = serve(fleet_app(), **etcd | {"etcd": relay.url}, node_name="a", lease=3)
        b = serve(fleet_app(), **etcd, node_name="b")
        holding(a.server.app.lock("door"))
        lease = a.server.wiring.node.lease
        old = lease.id
        relay.cut()
        ended_at = time.monotonic()
        shared_etcd.call("lease/revoke", ID=old)
        with b.server.app.lock("door", timeout=PATIENCE):
            if has_lease_faults():
                assert time.monotonic() - ended_at >= 3 and not lease.is_valid
            else:
                assert not b.server.wiring.node.grace.leases.rows
        relay.mend()
        eventually(lambda: lease.id != old and lease.is_valid)
        a.close()
