"""Jobs over several nodes: where partitions run, and what a change of leader or a loss leaves."""

import asyncio
import threading
from collections import Counter

import pytest

from bucketwheel.server import App
from bucketwheel.server.cluster.jobs import channel, leader
from bucketwheel.server.cluster.rpc.calls import NoAnswer, NotDelivered
from bucketwheel.server.cluster.rpc.peers import Peers
from bucketwheel.server.errors import RequestError
from bucketwheel.server.jobs import active_job as run_module
from bucketwheel.server.jobs import messages, placement
from bucketwheel.server.jobs.model import BadJob, NoSuchJob, WrongState
from support.apps import echo_app
from support.jobs import column, counts, ended, fleet_app, numbered, reaches, run
from support.waiting import PATIENCE, eventually, stays


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(run_module, "RETRY_PAUSE_SECONDS", 0)
    monkeypatch.setattr(placement, "REST_SECONDS", 0.01)
    monkeypatch.setattr(leader, "TICK_SECONDS", 0.02)


@pytest.fixture
def calls():
    return []


@pytest.fixture
def add(cluster, gate, calls):
    """add(name) starts a node, and waits until the others know. The first one leads."""
    nodes = []

    def add(name, *, app=None, dispatch=None, **settings):
        app = app or app_of(name, gate, calls)
        if dispatch:
            app.dispatch(dispatch)
        nodes.append(new := cluster.add(app, name, **settings))
        new.jobs = new.server.jobs
        for each in nodes:
            eventually(lambda each=each: each.server.is_stopping or knows(each.node, name))
        return new

    def knows(node, name):
        return node.leader and name in node.nodes.rows and node.nodes.rows[name].state == "running"

    yield add
    gate.open()
    for each in nodes:
        cluster.mend(each)


def app_of(name, gate, calls):
    app = fleet_app()

    @app.job
    def ping(device):
        return f"{device.ask(b'PING', timeout=PATIENCE).decode()} at {name}"

    @app.job
    def noted_ping(device):
        calls.append(device.id)
        return ping(device)

    @app.job
    def visit(device):
        return name

    @app.job(partitions=numbered)
    def where(key):
        return [name, threading.current_thread().name]

    def hold(key):
        calls.append(key)
        gate.wait()
        return key

    @app.job(partitions=numbered, combine=sum)
    def held(key):
        return hold(key)

    @app.job(partitions=numbered, combine=sum, idempotent=True)
    def held_again(key):
        return hold(key)

    @app.job(partitions=numbered, combine=lambda results: hold("combine") and sum(results))
    def slow_sum(key):
        return key

    @app.job(partitions=numbered)
    def fails(key):
        calls.append(key)
        raise TimeoutError

    return app


def on_b(name, key, places):
    return places.on("b")[key] if places.on("b") else None


def log_in(node, id):
    peer = node.log_in(id)
    eventually(lambda: node.server.device(id).is_held)
    return peer


@pytest.fixture
def tamper(monkeypatch):
    """tamper(f) has each call between nodes made by `await f(call, member, request, make)`."""
    original = Peers.call

    def tamper(function):
        async def call(self, member, call, request, *timeout):
            def make():
                return original(self, member, call, request, *timeout)

            return await function(call, member, request, make)

        monkeypatch.setattr(Peers, "call", call)

    return tamper


def test_devices_are_chosen_and_visited_over_the_whole_cluster(add):
    a, b, c = add("a"), add("b"), add("c")
    log_in(a, "m-1"), log_in(b, "m-2"), log_in(c, "m-3"), log_in(c, "other")
    a.server.device("m-1").group = b.server.device("m-2").group = "north"
    job = run(b.jobs, "visit", devices="m-*")
    assert column(job["partitions"], "result") == ["a", "b", "c"]
    log_in(c, "m-1")  # Its group at the node that it has left no longer counts.
    assert column(run(c.jobs, "visit", group="north")["partitions"], "key") == ["m-2"]
    assert c.jobs.submit("visit", ids=["m-2", "nobody\udc80"])["unknown_ids"] == 1
    assert [each["id"] for each in a.jobs.all()] == [1, 2, 3]
    with pytest.raises(NoSuchJob):
        c.jobs.get(4)
    with pytest.raises(WrongState, match="succeeded"):
        c.jobs.cancel(1)
    with pytest.raises(BadJob, match="of the 4 that are known"):
        c.jobs.submit("visit", group="pumps")
    with pytest.raises(BadJob, match=r"No device matches 'pump-\*'\."):
        c.jobs.submit("visit", devices="pump-*")


def test_a_device_is_followed_when_it_arrives_returns_or_hops(add):
    a, b = add("a"), add("b")
    first = log_in(a, "first")
    log_in(a, "hops")
    log_in(b, "returns").close()
    b.expect(offline_devices=1)
    id = b.jobs.submit("ping", ids=["first", "hops", "returns", "new"], concurrency=1)["id"]
    assert first.read_line() == b"PING"
    hopped = log_in(b, "hops")
    first.send_lines(b"1")
    assert hopped.read_line() == b"PING"
    hopped.send_lines(b"2")
    reaches(a.jobs, id, succeeded=2, waiting=2)
    for name in "returns", "new":
        peer = b.log_in(name)
        assert peer.read_line() == b"PING"
        peer.send_lines(b"3")
    ended(a.jobs, id)
    assert column(a.jobs.partitions(id), "result") == ["1 at a", "2 at b", "3 at b", "3 at b"]


@pytest.mark.parametrize("returns_to", ["a", "b"])
def test_a_command_that_was_never_sent_waits_for_its_device_on_any_node(add, calls, returns_to):
    nodes = {name: add(name) for name in "ab"}
    jobs, peer = nodes["a"].jobs, log_in(nodes["b"], "m")
    first = jobs.submit("ping", ids=["m"])["id"]
    assert peer.read_line() == b"PING"
    id = jobs.submit("noted_ping", ids=["m"], now=True)["id"]
    eventually(lambda: calls)
    peer.close()
    assert counts(ended(jobs, first)) == {"failed": 1}
    reaches(jobs, id, waiting=1)
    peer = nodes[returns_to].log_in("m")
    assert peer.read_line() == b"PING"
    peer.send_lines(b"2")
    ended(jobs, id)
    assert column(jobs.partitions(id), "result") == [f"2 at {returns_to}"]


def test_a_device_that_returns_under_identify_is_found_with_no_new_claim(add, gate, calls):
    def app(name):
        app = App()
        app.identify(lambda connection, frame: frame.decode())
        app.message(lambda device, frame: b"OK")
        app.jobs.update(app_of(name, gate, calls).jobs)
        return app

    a, b = add("a", app=app("a")), add("b", app=app("b"))
    log_in(b, "m").close()
    b.expect(offline_devices=1)
    id = a.jobs.submit("visit", devices="m")["id"]
    eventually(lambda: b.jobs._scheduler._runner._awaited)
    b.log_in("m")
    ended(a.jobs, id)
    assert column(a.jobs.partitions(id), "result") == ["b"]


def test_a_device_that_is_offline_everywhere_expires(add):
    a, b = add("a"), add("b")
    log_in(b, "gone").close()
    b.expect(offline_devices=1)
    assert counts(run(a.jobs, "visit", ids=["gone", "never"], expires=0)) == {"expired": 2}


def test_keys_spread_and_stay_through_a_join_and_a_change_of_leader(add):
    def places(node):
        return column(run(node.jobs, "where", {"count": 30})["partitions"], "result")

    a, b, _ = add("a", job_threads=4), add("b", job_threads=4), add("c", job_threads=4)
    before = places(b)
    assert {node for node, _ in before} == {"a", "b", "c"}
    add("d", job_threads=4)
    assert places(b) == before
    assert a.server.stop()
    for old, new in zip(before, places(b), strict=True):
        assert new == old if old[0] != "a" else new[0] != "a"


def test_the_dispatch_hook_chooses_among_every_thread_or_those_at_the_device(add):
    seen = {}

    def dispatch(name, key, places):
        seen[name] = [places.node_of(place) for place in places]
        return places[key] if name == "where" else places[-1]

    b, a = add("b", dispatch=dispatch, job_threads=2), add("a", job_threads=1)
    job = run(a.jobs, "where", {"count": 3})
    threads = [f"{node} {thread[-1]}" for node, thread in column(job["partitions"], "result")]
    assert threads == ["a 0", "b 0", "b 1"]
    log_in(a, "m")
    assert column(run(b.jobs, "visit", ids=["m"])["partitions"], "result") == ["a"]
    assert seen == {"where": ["a", "b", "b"], "visit": ["a"]}


def test_limits_hold_across_the_cluster(add, gate, calls):
    add("a")
    jobs = add("b").jobs
    assert counts(run(jobs, "fails", {"count": 1}, retries=2)) == {"failed": 1}
    assert calls == [0, 0, 0]
    job = run(jobs, "fails", {"count": 9}, concurrency=1, abort_after=2)
    assert counts(job) == {"failed": 2, "cancelled": 7}
    id = jobs.submit("held", {"count": 9}, concurrency=3)["id"]
    gate.expect(3)
    assert stays(lambda: counts(jobs.get(id)) == {"running": 3, "waiting": 6})


def test_the_next_leader_adopts_what_is_running(add, gate, calls):
    a, b = add("a", dispatch=on_b), add("b", dispatch=on_b)
    id = a.jobs.submit("held", {"count": 4}, concurrency=2)["id"]
    gate.expect(2)
    assert a.server.stop()
    assert stays(lambda: counts(b.jobs.get(id)) == {"running": 2, "waiting": 2})
    gate.open()
    assert ended(b.jobs, id)["result"] == 6
    assert sorted(calls) == [0, 1, 2, 3]


def test_an_outcome_that_the_old_leader_never_heard_is_kept(add, cluster, tamper, gate, calls):
    a, b = add("a", dispatch=on_b), add("b")
    id = a.jobs.submit("held", {"count": 2})["id"]
    gate.expect(2)
    unheard = []

    async def deafen(call, member, request, make):
        if call is channel.REPORTS and member.name == "a":
            unheard[:] = request.messages
            raise NotDelivered("lost")
        return await make()

    tamper(deafen)
    gate.open()
    eventually(lambda: len(unheard) == 2)
    cluster.cut_off(a)
    assert ended(b.jobs, id)["result"] == 1
    assert sorted(calls) == [0, 1]


def test_a_start_that_was_stored_but_never_sent_is_made_once(add, cluster, tamper, gate, calls):
    a, b = add("a", dispatch=on_b), add("b")
    unsent, term = [], a.node.term

    async def lose_go(call, member, request, make):
        is_old = call is channel.ORDERS and request.leader_epoch.term == term
        if is_old and any(isinstance(each, messages.Go) for each in request.messages):
            unsent.append(request)
            raise NotDelivered("lost")
        return await make()

    tamper(lose_go)
    gate.open()
    id = a.jobs.submit("held", {"count": 1})["id"]
    eventually(lambda: unsent)
    cluster.cut_off(a)
    assert counts(ended(b.jobs, id)) == {"succeeded": 1}
    tamper(lambda call, member, request, make: make())
    with pytest.raises(RequestError, match="follows another leader"):
        a.node.run(
            lambda: a.server.wiring.peers.call(b.server.wiring.peers.me, channel.ORDERS, unsent[0])
        )
    assert calls == [0]


@pytest.mark.parametrize("lost", ["leader", "follower"])
@pytest.mark.parametrize(
    ("name", "outcome", "tries"),
    [("held", {"succeeded": 1, "interrupted": 1}, 2), ("held_again", {"succeeded": 2}, 3)],
)
def test_what_ran_on_a_lost_node_is_as_after_a_crash(
    add, cluster, gate, calls, lost, name, outcome, tries
):
    a, b = add("a"), add("b")
    id = a.jobs.submit(name, {"count": 2})["id"]
    gate.expect(2)
    gone, left = (a, b) if lost == "leader" else (b, a)
    cluster.cut_off(gone)
    eventually(lambda: len(calls) == 3 or left.jobs.get(id)["counts"]["interrupted"])
    gate.open()
    assert (counts(ended(left.jobs, id)), len(calls)) == (outcome, tries)


def test_every_call_may_lose_its_answer_and_be_made_again(add, tamper, gate, calls):
    add("a")
    b = add("b")
    made = Counter()

    async def twice(call, member, request, make):
        answer = await make()
        which = getattr(request, "first", None) if call is not leader.ASK else repr(request)
        made[which := (call.name, member.name, getattr(request, "lease", 0), which)] += 1
        if isinstance(getattr(request, "request", None), messages.Steer):
            while len(calls) < 2:  # So that a second restart would find something to restart.
                await asyncio.sleep(0.001)
        if made[which] == 1:
            raise NoAnswer("lost")
        return answer

    tamper(twice)
    run(b.jobs, "fails", {"count": 1})
    b.jobs.restart(1)
    ended(b.jobs, 1)
    assert calls == [0, 0]
    calls.clear()
    gate.open()
    assert run(b.jobs, "held", {"count": 20})["result"] == 190
    assert (sorted(calls), len(b.jobs.all())) == (list(range(20)), 2)


@pytest.mark.parametrize("step", [messages.Fill, messages.Launch])
def test_a_submission_across_a_change_of_leader_makes_one_job(add, cluster, tamper, step):
    a, b = add("a"), add("b")

    async def depose(call, member, request, make):
        answer = await make()
        if member.name == "a" and isinstance(getattr(request, "request", None), step):
            await asyncio.to_thread(cluster.cut_off, a)
            raise NoAnswer("lost")
        return answer

    tamper(depose)
    id = b.jobs.submit("visit", ids=["m", "n"])["id"]
    assert [(job["id"], job["total"]) for job in b.jobs.all()] == [(id, 2)]


def test_a_combine_is_not_repeated_for_a_new_leader(add, gate, calls):
    a, b = add("a", app=fleet_app()), add("b")
    id = b.jobs.submit("slow_sum", {"count": 4})["id"]
    gate.expect()
    assert a.server.stop()
    assert b.jobs.get(id)["state"] == "running"
    gate.open()
    assert (ended(b.jobs, id)["result"], calls) == (6, ["combine"])


def test_a_node_without_the_template_gets_no_work(add):
    old, new = add("old", app=fleet_app()), add("new")
    assert old.jobs.all() == []
    job = run(new.jobs, "where", {"count": 6})
    assert {node for node, _ in column(job["partitions"], "result")} == {"new"}
    log_in(old, "m")
    id = new.jobs.submit("visit", ids=["m"])["id"]
    assert stays(lambda: counts(old.jobs.get(id)) == {"waiting": 1})
    assert new.server.stop()
    assert "no job named 'visit'" in ended(old.jobs, id)["error"]


def test_a_draining_node_s_devices_do_not_expire_while_they_move(add):
    a, b = add("a"), add("b")
    busy = log_in(b, "busy")
    log_in(b, "m")
    device_claims = a.jobs.submit("ping", ids=["busy"])["id"]
    assert busy.read_line() == b"PING"
    b.request_stop()
    id = b.jobs.submit("visit", ids=["m"], expires=0)["id"]
    assert stays(lambda: counts(a.jobs.get(id)) == {"waiting": 1})
    log_in(a, "m")
    assert counts(ended(a.jobs, id)) == {"succeeded": 1}
    busy.send_lines(b"PONG")
    assert counts(ended(a.jobs, device_claims)) == {"succeeded": 1}


def test_a_node_in_doubt_starts_nothing(add):
    a, b = add("a"), add("b")
    b.link.is_cut = True

    async def doubt():
        b.node.lease._set_valid_until(0)

    b.node.run(doubt)
    job = run(a.jobs, "where", {"count": 6})
    assert {node for node, _ in column(job["partitions"], "result")} == {"a"}


def test_a_node_that_cannot_call_the_leader_holds_up_no_job(add, tamper, monkeypatch):
    monkeypatch.setattr(channel, "HICCUP_SECONDS", 0.01)
    monkeypatch.setattr(leader, "HEARTBEATS", 500)
    a, b = add("a"), add("b")
    run(a.jobs, "fails", {"count": 1})

    async def mute(call, member, request, make):
        if call is channel.REPORTS and request.lease == b.node.lease.id:
            raise NotDelivered("lost")
        return await make()

    tamper(mute)
    job = run(a.jobs, "where", {"count": 6})
    assert {node for node, _ in column(job["partitions"], "result")} == {"a"}
    tamper(lambda call, member, request, make: make())


def test_when_all_drain_at_once_every_outcome_is_stored(add, gate, calls):
    a, b = add("a", dispatch=on_b), add("b")
    id = a.jobs.submit("held", {"count": 3}, concurrency=2)["id"]
    gate.expect(2)
    b.request_stop()
    assert a.server.stop()
    gate.open()
    assert b.wait()
    assert sorted(calls) == [0, 1]
    assert ended(add("c").jobs, id)["result"] == 3
    assert sorted(calls) == [0, 1, 2]


def test_a_stop_that_cannot_hand_in_an_outcome_says_so(add, cluster, gate, caplog):
    a = add("a", drain_timeout=0.2)
    a.jobs.submit("held", {"count": 1})
    gate.expect(1)
    cluster.cut_off(a)
    eventually(lambda: a.jobs._scheduler._leader._thread is None)
    gate.open()
    eventually(lambda: not a.server._pool.running)
    a.request_stop()
    assert not a.wait()
    assert "abandoned the outcomes of partitions" in caplog.text


def test_expiry_counts_against_a_cluster_that_was_down_but_not_a_new_leader(add):
    a = add("a")
    id = a.jobs.submit("where", {"count": 9}, rate=0.001, expires=0)["id"]
    reaches(a.jobs, id, succeeded=1, waiting=8)
    b = add("b")
    assert a.server.stop()
    assert stays(lambda: not b.jobs.get(id)["counts"]["expired"])
    assert b.server.stop()
    assert "down past --expires" in ended(add("c").jobs, id)["error"]


def test_a_numbered_connection_is_not_taken_for_one_of_a_node_s_earlier_life(add):
    def app():
        app = echo_app()

        @app.job
        def reboot(device):
            device.send(b"REBOOT")

        return app

    a, b = add("a", app=app()), add("b", app=app())
    id = a.jobs.submit("reboot", ids=["connection-1@b"])["id"]
    assert b.server.stop()
    eventually(lambda: "b" not in a.node.nodes.rows)
    peer = add("b", app=app()).connect()
    assert peer.ask(b"hello") == b"hello"
    assert run(a.jobs, "reboot", devices="*")["state"] == "succeeded"
    assert peer.read_line() == b"REBOOT"
    assert peer.hears_nothing()
    assert counts(a.jobs.get(id)) == {"waiting": 1}
