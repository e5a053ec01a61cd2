"""The bucket table behaves as one first-in, first-out queue, from one thread or many."""

import collections
import gc
import itertools
import queue
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bucketwheel.fastcore import BucketTable
from support.waiting import PATIENCE, eventually

TICKETS = 1 << 63

steps = st.lists(st.tuples(st.sampled_from(["insert", "fetch"]), st.integers(1, 40)), max_size=20)


@given(
    buckets=st.sampled_from([1, 2, 3, 7, 64]),
    first_ticket=st.sampled_from([0, (1 << 32) - 5]) | st.integers(TICKETS - 60, TICKETS - 1),
    before_close=steps,
    after_close=steps,
)
def test_the_table_matches_a_deque(buckets, first_ticket, before_close, after_close):
    table = BucketTable(buckets=buckets, first_ticket=first_ticket)
    model = collections.deque()
    inserted = fetched = first_ticket
    closed = False
    for action, times in [*before_close, ("close", 2), *after_close]:
        for _ in range(times):
            if action == "close":
                table.close()
                closed = True
            elif action == "insert" and closed:
                with pytest.raises(RuntimeError):
                    table.insert(object())
            elif action == "insert":
                model.append(object())
                table.insert(model[-1])
                inserted += 1
            elif model:
                assert table.fetch() is model.popleft()
                fetched += 1
            else:
                with pytest.raises(queue.Empty):
                    table.fetch(timeout=None if closed else 0)
        assert len(table) == len(model)
        assert table.insertion_index == inserted % TICKETS
        assert table.fetch_index == fetched % TICKETS


@pytest.mark.parametrize("buckets", [0, -1])
def test_a_table_needs_a_bucket(buckets):
    with pytest.raises(ValueError, match="buckets"):
        BucketTable(buckets=buckets)


def test_any_object_is_an_id_and_may_repeat():
    table = BucketTable()
    ids = [None, 0, "", "meter", "meter", []]
    for id_ in ids:
        table.insert(id_)
    assert [table.fetch() for _ in ids] == ids


def test_a_fetch_that_timed_out_takes_no_ticket():
    table = BucketTable()
    with pytest.raises(queue.Empty):
        table.fetch(timeout=0.005)
    assert table.fetch_index == 0
    table.insert("meter")
    assert table.fetch(timeout=0.005) == "meter"


@given(
    buckets=st.sampled_from([1, 3, 64]),
    first_ticket=st.just(0) | st.integers(TICKETS - 300, TICKETS - 1),
    steps=st.lists(st.integers(-300, 300), max_size=20),
)
def test_batches_match_a_deque(buckets, first_ticket, steps):
    table, model = BucketTable(buckets=buckets, first_ticket=first_ticket), collections.deque()
    for count in steps:
        if count >= 0:
            model.extend(ids := [object() for _ in range(count)])
            table.insert_many(ids if count % 2 else iter(ids))
        elif model:
            expected = [model.popleft() for _ in range(min(-count, len(model)))]
            assert table.fetch_many(-count) == expected
        else:
            with pytest.raises(queue.Empty):
                table.fetch_many(-count, timeout=0)
        assert len(table) == len(model)
    assert drain(table, 0) == list(model)
    assert table.fetch_index == table.insertion_index


def test_a_batch_is_added_whole_or_not_at_all():
    table = BucketTable()
    with pytest.raises(ZeroDivisionError):
        table.insert_many(1 / each for each in (1, 0))
    with pytest.raises(TypeError, match="not the one id 'meter'"):
        table.insert_many("meter")
    table.insert_many(range(5000))
    table.close()
    with pytest.raises(RuntimeError, match="closed"):
        table.insert_many([1, 2])
    assert table.fetch_many(sys.maxsize) == list(range(5000))
    with pytest.raises(queue.Empty):
        table.fetch_many(1)


def test_a_bad_argument_takes_no_id():
    table = BucketTable()
    table.insert("meter")
    with pytest.raises(ValueError, match="most"):
        table.fetch_many(0)
    with pytest.raises(ValueError, match="time-out"):
        table.fetch_many(1, -1)
    with pytest.raises(ValueError, match="time-out"):
        table.fetch(-1)
    assert len(table) == 1


@pytest.mark.parametrize("buckets", [1, 3, 64])
def test_batches_of_many_threads_stay_whole_and_in_order(buckets):
    table, size, total = BucketTable(buckets=buckets), 100, 30_000

    def consume(most):
        batches = []
        with pytest.raises(queue.Empty):
            while True:
                batches.append(table.fetch_many(most))
        return batches

    with ThreadPoolExecutor(6) as pool:
        consuming = [pool.submit(consume, most) for most in (1, 7, 250)]
        list(pool.map(table.insert_many, (range(n, n + size) for n in range(0, total, size))))
        table.close()
        batches = [batch for each in consuming for batch in each.result()]
    assert sorted(itertools.chain(*batches)) == list(range(total))
    for batch in batches:
        assert all(b == a + 1 or b % size == 0 for a, b in itertools.pairwise(batch))


def test_one_batch_wakes_as_many_sleepers_as_it_has_ids():
    table = BucketTable()
    with ThreadPoolExecutor(8) as pool, closing(table):
        for _ in range(20):
            fetches = [pool.submit(table.fetch_many, 1) for _ in range(8)]
            table.insert_many(range(8))
            assert sorted(fetch.result(PATIENCE) for fetch in fetches) == [[n] for n in range(8)]


def drain(table, timeout=None):
    """Fetch until the table is closed and empty, or a fetch times out."""
    ids = []
    try:
        while True:
            ids.append(table.fetch(timeout))
    except queue.Empty:
        return ids


@pytest.mark.parametrize(("buckets", "first_ticket"), [(1, 0), (3, TICKETS - 5000), (64, 0)])
@pytest.mark.parametrize("consumers", [1, 4])
def test_many_threads_lose_double_and_reorder_nothing(buckets, first_ticket, consumers):
    table = BucketTable(buckets=buckets, first_ticket=first_ticket)
    producers, each = 4, 5000

    def produce(producer):
        for number in range(each):
            table.insert((producer, number))

    with ThreadPoolExecutor(producers + consumers) as pool:
        consuming = [pool.submit(drain, table) for _ in range(consumers)]
        list(pool.map(produce, range(producers)))
        table.close()
        seen = [consumer.result() for consumer in consuming]
    assert sorted(itertools.chain(*seen)) == list(itertools.product(range(producers), range(each)))
    for ids, producer in itertools.product(seen, range(producers)):
        numbers = [number for source, number in ids if source == producer]
        assert numbers == sorted(numbers)


def test_no_wake_up_is_lost():
    there, back = BucketTable(), BucketTable()

    def bounce():
        for _ in range(2000):
            back.insert(there.fetch(PATIENCE))

    with ThreadPoolExecutor(1) as pool:
        bouncing = pool.submit(bounce)
        for number in range(2000):
            there.insert(number)
            assert back.fetch(PATIENCE) == number
        bouncing.result()


def test_a_burst_wakes_as_many_sleepers_as_it_has_ids():
    table = BucketTable()
    with ThreadPoolExecutor(8) as pool:
        for _ in range(50):
            fetches = [pool.submit(table.fetch) for _ in range(8)]
            for number in range(8):
                table.insert(number)
            try:
                assert sorted(fetch.result(PATIENCE) for fetch in fetches) == list(range(8))
            except TimeoutError:
                table.close()
                raise


def test_sleepers_that_time_out_do_not_swallow_a_wake_up():
    table, fetched = BucketTable(), queue.SimpleQueue()
    done = threading.Event()

    def impatient():
        while not done.is_set():
            for id_ in drain(table, timeout=0.00005):
                fetched.put(id_)

    def patient():
        with pytest.raises(queue.Empty):
            while True:
                fetched.put(table.fetch())

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(work) for work in (patient, impatient, impatient)]
        try:
            for number in range(1000):
                if number == 900:
                    done.set()
                table.insert(number)
                assert fetched.get(timeout=PATIENCE) == number
        finally:
            done.set()
            table.close()
    assert [worker.result() for worker in workers] == [None] * 3


@pytest.mark.parametrize("buckets", [1, 5])
def test_an_insert_that_races_close_either_raises_or_is_delivered(buckets):
    def produce(table, producer):
        for number in range(2000):
            try:
                table.insert((producer, number))
            except RuntimeError:
                return number
            if number % 50 == 0:
                threading.Event().wait(0.00001)  # Lets the closing thread in.
        return number + 1

    with ThreadPoolExecutor(5) as pool:
        for _ in range(25):
            table = BucketTable(buckets=buckets)
            consuming = [pool.submit(drain, table) for _ in range(2)]
            producing = [pool.submit(produce, table, producer) for producer in range(3)]
            eventually(lambda table=table: table.insertion_index)
            table.close()
            accepted = [
                (producer, number)
                for producer, inserted in enumerate(producing)
                for number in range(inserted.result())
            ]
            assert sorted(consuming[0].result() + consuming[1].result()) == accepted


class Id:
    pass


def test_the_table_holds_an_id_only_while_it_is_inside():
    table = BucketTable(buckets=2)
    alive = weakref.WeakSet()

    def new_id():
        alive.add(id_ := Id())
        return id_

    table.insert(new_id())
    table.insert_many([new_id() for _ in range(6)])
    assert len(alive) == 7
    table.fetch()
    table.fetch_many(2)
    assert len(alive) == 4
    table.close()
    with pytest.raises(RuntimeError):
        table.insert(new_id())
    gc.collect()
    assert len(alive) == 4
    del table
    assert len(alive) == 0
