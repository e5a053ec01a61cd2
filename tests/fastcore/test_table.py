"""The bucket table behaves as one first-in, first-out queue, from one thread or many."""

import collections
import gc
import itertools
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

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

    for _ in range(5):
        table.insert(new_id())
    assert len(alive) == 5
    table.fetch()
    assert len(alive) == 4
    table.close()
    with pytest.raises(RuntimeError):
        table.insert(new_id())
    gc.collect()
    assert len(alive) == 4
    del table
    assert len(alive) == 0
