"""Nodes join, lead, doubt, return and leave."""

import pytest

from bucketwheel.server import StartupError
from bucketwheel.server.cluster.coordination import Put, Swap
from support.apps import echo_app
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


def test_a_leader_whose_lease_ended_comes_back_as_a_follower(cluster):
    a = cluster.add(echo_app(), "a")
    eventually(lambda: a.node.term)
    b = cluster.add(echo_app(), "b")
    cluster.cut_off(a)
    assert a.node.term is None
    eventually(lambda: b.node.term)
    cluster.mend(a)
    eventually(lambda: a.node.lease.is_sure and names(b) == ["a", "b"])
    assert (leader(a), a.node.term) == ("b", None)


@pytest.mark.slow
def test_a_name_that_is_in_use_is_refused(cluster):
    cluster.add(echo_app(), "a", lease=2)
    with pytest.raises(StartupError, match=r"another node is named a\. .*--node-name"):
        cluster.add(echo_app(), "a")


def test_keys_of_a_newer_format_are_refused(cluster):
    cluster.store.run(lambda memory: memory.swap([Swap({}, [Put("format", b'{"version": 2}')])]))
    with pytest.raises(StartupError, match="have format 2"):
        cluster.add(echo_app())
