"""app.lock and app.semaphore mean the same with no server, on a lone one, and across nodes."""

import asyncio
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from bucketwheel.server import App, LockLost, lone_locks
from bucketwheel.server.cluster import lock_queues
from support.apps import echo_app
from support.waiting import PATIENCE, eventually, stays


@pytest.fixture(params=["no server", "lone server", "two nodes"])
def apps(request):
    if request.param == "two nodes":
        cluster = request.getfixturevalue("cluster")
        return [cluster.add(echo_app()).server.app for _ in range(2)]
    app = echo_app()
    if request.param == "lone server":
        request.getfixturevalue("serve")(app)
    return [app, app]


@pytest.fixture
def threads(apps):
    with ThreadPoolExecutor(16) as threads:
        yield threads


def take(app, name="door", permits=1, **options):
    with app.semaphore(name, permits, **options) as token:
        return token


def queue_length(app):
    queues, _ = next(iter(app.locks._held.values()))
    if isinstance(queues, lone_locks.LoneLocks):
        return sum(each.holders + len(each.waiters) for each in list(queues._queues.values()))
    return len(queues._node.locks.rows)


def test_takers_are_served_in_order_with_rising_tokens(apps, threads):
    order, tokens = [], []

    def enter(app, number):
        with app.lock("door") as token:
            order.append(number)
            tokens.append(token)

    with apps[0].lock("door") as first:
        for number, app in zip(range(6), itertools.cycle(apps)):
            last = threads.submit(enter, app, number)
            eventually(lambda n=number: queue_length(apps[0]) == n + 2)
        assert stays(lambda: not order)
    last.result(PATIENCE)
    assert order == list(range(6))
    assert [first, *tokens] == sorted({first, *tokens})


def test_a_semaphore_lets_in_its_number_and_no_more(apps, threads):
    inside, leave = [], threading.Semaphore(0)

    def enter(app):
        with app.semaphore("pool", 3):
            inside.append(None)
            assert leave.acquire(timeout=PATIENCE)

    entries = [threads.submit(enter, app) for app in apps * 3]
    for entered in (3, 4, 5, 6):
        eventually(lambda n=entered: len(inside) >= n)
        assert stays(lambda n=entered: len(inside) == n)
        leave.release()
    leave.release(2)
    assert [each.result(PATIENCE) for each in entries] == [None] * 6


@pytest.mark.parametrize("timeout", [0, 0.02])
def test_one_that_times_out_leaves_the_queue(apps, threads, timeout):
    with apps[0].lock("door"):
        with pytest.raises(TimeoutError, match="did not get the lock 'door'"):
            threads.submit(take, apps[1], timeout=timeout).result()
        assert threads.submit(take, apps[1], "door/other", timeout=timeout).result()
        eventually(lambda: queue_length(apps[0]) == 1)
    assert threads.submit(take, apps[1], timeout=timeout).result()


def test_the_smaller_number_of_permits_counts(apps, threads):
    with apps[0].lock("door"), pytest.raises(TimeoutError):
        threads.submit(take, apps[1], permits=5, timeout=0).result()


def test_taking_a_lock_twice_raises_and_an_error_frees_it(apps, threads):
    lock = apps[0].lock("door")
    with pytest.raises(RuntimeError, match="already holds 'door'"), lock, lock:
        pass
    assert threads.submit(take, apps[1], timeout=0).result()
    with lock:
        pass


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda app: app.lock(""), "name"),
        (lambda app: app.lock(b"door"), "name"),
        (lambda app: app.semaphore("door", 0), "permits"),
        (lambda app: app.lock("door", timeout=-1), "timeout"),
        (lambda app: app.lock("door", timeout=float("nan")), "timeout"),
    ],
)
def test_bad_arguments_are_named(make, complaint):
    with pytest.raises(ValueError, match=complaint):
        make(App())


def test_a_holder_that_loses_its_lease_is_told_and_fenced_off(cluster):
    a, b = cluster.add(echo_app(), lease=2), cluster.add(echo_app())
    with ExitStack() as held:
        old = held.enter_context(a.server.app.lock("door"))
        cluster.cut_off(a)
        assert take(b.server.app) > old
        with pytest.raises(TimeoutError, match="in doubt of its lease"):
            take(a.server.app, "other", timeout=0)
        cluster.mend(a)
        eventually(lambda: a.node.lease.is_valid)
        with pytest.raises(LockLost, match="'door'"):
            held.close()
    assert take(a.server.app) > old


def test_a_waiter_outlasts_an_outage(cluster):
    a, b = cluster.add(echo_app(), lease=2), cluster.add(echo_app())
    with ThreadPoolExecutor() as threads:
        with b.server.app.lock("door"):
            waiter = threads.submit(take, a.server.app)
            eventually(lambda: len(b.node.locks.rows) == 2)
            cluster.cut_off(a)
        assert stays(lambda: not waiter.done())
        cluster.mend(a)
        assert waiter.result(PATIENCE)


def test_a_release_that_cannot_be_written_yet_is_written_later(cluster):
    a, b = cluster.add(echo_app()), cluster.add(echo_app())
    with a.server.app.lock("door"):
        a.link.is_cut = True
    cluster.mend(a)
    assert take(b.server.app)


def test_a_time_out_holds_while_the_store_is_silent(cluster, monkeypatch):
    monkeypatch.setattr(lock_queues, "ASK_SECONDS", 0.02)
    a = cluster.add(echo_app(), lease=3600)
    eventually(lambda: a.node.term)
    monkeypatch.setattr(a.link, "transact", lambda transactions: asyncio.sleep(PATIENCE, [None]))
    with ThreadPoolExecutor() as threads:
        error = threads.submit(take, a.server.app, timeout=0.01).exception(PATIENCE / 2)
    assert isinstance(error, TimeoutError)


def test_a_thread_that_outlives_its_node_gets_no_lock(cluster):
    a, b = cluster.add(echo_app()), cluster.add(echo_app())
    a.close()
    with b.server.app.lock("door"), pytest.raises(ConnectionError, match="has stopped"):
        take(a.server.app)


def test_the_lifespan_may_lock_and_tokens_rise_though_the_clock_goes_back(
    serve, tmp_path, monkeypatch
):
    tokens = []
    app = echo_app()

    @app.lifespan
    def lifespan():
        tokens.append(take(app))
        yield

    serve(app, data_dir=tmp_path).close()
    monkeypatch.setattr(lone_locks, "time", type("Clock", (), {"time_ns": lambda: 10**9}))
    serve(app, data_dir=tmp_path).close()
    assert time.time() < tokens[0] < tokens[1]


def test_tokens_rise_past_those_that_were_reserved(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(lone_locks, "TOKENS_AT_ONCE", 2)
    monkeypatch.setattr(lone_locks, "time", type("Clock", (), {"time_ns": lambda: 10**9}))
    serve(app := echo_app(), data_dir=tmp_path)
    tokens = [take(app) for _ in range(5)]
    assert tokens == sorted(set(tokens))


def test_a_stop_tells_a_lone_servers_holders_and_waiters(serve):
    server = serve(app := echo_app())
    with ThreadPoolExecutor() as threads, pytest.raises(LockLost, match="'door'"), app.lock("door"):
        waiter = threads.submit(take, app)
        eventually(lambda: queue_length(app) == 2)
        server.close()
        assert isinstance(waiter.exception(PATIENCE), ConnectionError)


def test_a_waiter_that_gives_up_lets_in_those_behind_it(apps, threads):
    async def wait_and_give_up():
        async def enter():
            async with apps[1].lock("door"):
                pass

        task = asyncio.create_task(enter())
        await asyncio.to_thread(eventually, lambda: queue_length(apps[0]) == 2)
        behind = threads.submit(take, apps[1], permits=2)
        await asyncio.to_thread(eventually, lambda: queue_length(apps[0]) == 3)
        assert not behind.done()  # There is a permit for it, but it may not overtake.
        task.cancel()
        await asyncio.wait([task])
        return behind

    with apps[0].semaphore("door", 2):
        behind = asyncio.run(wait_and_give_up())
    assert behind.result(PATIENCE)
    assert take(apps[0])


def test_a_task_times_out_as_a_thread_does(apps):
    async def enter():
        async with apps[1].lock("door", timeout=0) as token:
            return token

    with apps[0].lock("door"), pytest.raises(TimeoutError, match="did not get the lock 'door'"):
        asyncio.run(enter())
    assert take(apps[0])
