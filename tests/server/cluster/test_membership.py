"""Nodes join, lead, doubt, return and leave."""

import shutil

import pytest

from bucketwheel.server import StartupError
from bucketwheel.server.cluster.store import Put, Transaction
from support.apps import app_with_login, echo_app
from support.etcd import Etcd, encoded
from support.relay import Relay
from support.waiting import eventually


def names(harness):
    return sorted(member.name for member in harness.node.members.values())


def leader(harness):
    return harness.node.leader and harness.node.leader.name


def test_nodes_see_each_other_and_agree_on_one_leader(cluster):
    a = cluster.add(echo_app(), "a")
    eventually(lambda: a.node.term)
    b = cluster.add(echo_app(), "b")
    eventually(lambda: names(a) == names(b) == ["a", "b"])
    assert (leader(a), leader(b), b.node.term) == ("a", "a", None)
    assert b.node.nodes.rows["a"].address == a.server.address


def test_a_node_that_stops_leaves_at_once_and_another_leads(cluster):
    a = cluster.add(echo_app(), "a", lease=3600)
    term = eventually(lambda: a.node.term)
    b = cluster.add(echo_app(), "b")
    a.close()
    eventually(lambda: names(b) == ["b"])
    assert eventually(lambda: b.node.term) > term


def test_a_leader_whose_lease_ended_comes_back_as_a_follower(cluster, caplog):
    caplog.set_level("INFO", "bucketwheel")
    a = cluster.add(echo_app(), "a")
    eventually(lambda: a.node.term)
    b = cluster.add(echo_app(), "b")
    cluster.cut_off(a)
    assert a.node.term is None
    eventually(lambda: b.node.term)
    assert "sure of the lease again" not in caplog.text
    cluster.mend(a)
    eventually(lambda: a.node.lease.is_valid and names(b) == ["a", "b"])
    assert (leader(a), a.node.term) == ("b", None)
    eventually(lambda: "sure of the lease again" in caplog.text)


def test_a_lone_node_whose_lease_ended_leads_again(cluster):
    a = cluster.add(echo_app(), "a")
    term = eventually(lambda: a.node.term)
    cluster.cut_off(a)
    cluster.mend(a)
    assert eventually(lambda: a.node.term) > term


@pytest.mark.slow
@pytest.mark.parametrize("rival", ["a", "a/1"])
def test_a_name_that_is_in_use_is_refused(cluster, rival):
    cluster.add(echo_app(), rival, lease=2)
    with pytest.raises(StartupError, match=r"another node is named a\. .*--node-name"):
        cluster.add(echo_app(), "a", lease=2)


def test_keys_of_a_newer_format_are_refused(cluster):
    cluster.store.run(
        lambda memory: memory.transact([Transaction({}, [Put("format", b'{"version": 2}')])])
    )
    with pytest.raises(StartupError, match="have format 2"):
        cluster.add(echo_app())


@pytest.mark.slow
@pytest.mark.parametrize("writes", [0, 40])  # With 40, its revision does not show that it is new.
def test_after_etcd_is_wiped_devices_are_served_and_epochs_and_tokens_rise(serve, tmp_path, writes):
    app = app_with_login()

    @app.message
    def message(device, frame):
        with app.lock("door") as token:
            return b"%d %d" % (device.epoch, token)

    def numbers():
        return [int(each) for each in node.log_in("meter").ask(b"?").split()]

    with Etcd(tmp_path) as etcd, Relay(etcd.urls[0]) as relay:
        node = serve(app, etcd=relay.url, lease=2)
        before = [numbers() for _ in range(5)][-1]
        lease = node.server.wiring.node.lease
        old, (member,) = lease.id, etcd.members
        relay.cut()
        member.kill()
        shutil.rmtree(member.data_dir)
        member.start()
        for _ in range(writes):
            etcd.call("kv/put", key=encoded("another program's"))
        relay.mend()
        eventually(lambda: lease.id not in (0, old) and lease.is_valid)
        assert min(numbers()) > max(before)
        node.close()
