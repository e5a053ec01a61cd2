"""Batches, retries and bad records, apart from any server."""

import random
from typing import NamedTuple

import pytest

from bucketwheel.server import BadRecord, Retry
from bucketwheel.server.sinks import batch_writer
from bucketwheel.server.sinks.batch_writer import BatchWriter


class Row(NamedTuple):
    device: int
    number: int


class Run:
    """A writer over these rows, which stops once they are settled or after `most_calls`."""

    def __init__(
        self,
        rows,
        fails,
        *,
        infers=True,
        batch=1000,
        most_calls=10_000,
        reorders=True,
        records_each=1,
    ):
        self.waiting, self.written, self.bad, self.calls = list(rows), [], [], []
        self._records_each = records_each
        self._fails, self._most_calls, self._total = fails, most_calls, len(rows)
        self.writer = BatchWriter(
            "it", self, self._write, batch=batch, infers=infers, may_reorder_devices=reorders
        )
        self.writer.run()

    def _write(self, rows):
        self.calls.append(rows)
        if len(self.calls) == self._most_calls:
            self.writer.stop()
        if error := self._fails(rows, len(self.calls)):
            raise error

    def take(self, most, timeout):
        taken, self.waiting = self.waiting[:most], self.waiting[most:]
        return taken

    def interrupt(self):
        pass

    def records(self, units):
        return [unit for unit in units for _ in range(self._records_each)]

    def settle(self, units, error=None):
        (self.written if error is None else self.bad).extend(units)
        if len(self.written) + len(self.bad) == self._total:
            self.writer.stop()


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(batch_writer, "LONGEST_PAUSE_SECONDS", 1e-5)


def fleet(count, devices):
    return [Row(number % devices, number) for number in range(count)]


def is_in_each_devices_order(rows):
    return sorted(rows, key=lambda row: row.device) == sorted(rows)


@pytest.mark.parametrize("kind", [BadRecord, ValueError])
def test_one_bad_record_among_many_costs_few_calls(kind):
    rows = fleet(100_000, 500)
    run = Run(rows, lambda some, _: rows[31_234] in some and kind(), batch=10_000)
    assert run.bad == [rows[31_234]]
    assert is_in_each_devices_order(run.written)
    assert len(run.calls) < 40


def test_a_suspect_needs_three_failures_with_other_devices_written_between():
    rows = fleet(6, 3)
    run = Run(rows, lambda some, _: rows[0] in some and ValueError())
    alone = [call[0].number for call in run.calls if len(call) == 1]
    assert (alone[:5], run.bad) == ([0, 1, 0, 2, 0], [rows[0]])


def test_with_nobody_to_compare_with_a_suspect_goes_on_waiting():
    rows = fleet(5, 1)
    run = Run(rows, lambda some, _: rows[1] in some and ValueError(), most_calls=50)
    assert (run.written, run.bad, run.writer.suspects) == (rows[:1], [], [rows[1]])


@pytest.mark.parametrize("error, infers", [(OSError(), False), (Retry(0), True)])
def test_a_built_in_writer_and_retry_never_split_a_batch(error, infers):
    rows = fleet(10, 5)
    run = Run(rows, lambda _, call: call < 20 and error, infers=infers)
    assert run.calls == [rows] * 20


@pytest.mark.parametrize("seed", range(40))
def test_an_outage_sets_nothing_aside_and_keeps_each_devices_order(seed):
    chance = random.Random(seed)
    rows = fleet(400, chance.choice([4, 30]))
    kind = chance.choice([BadRecord, ValueError])
    poison = set(chance.sample(rows[:300], chance.randrange(4)))
    start = chance.randrange(1, 10)
    outage = range(start, start + chance.randrange(200))

    def fails(some, call):
        return ValueError() if call in outage else not poison.isdisjoint(some) and kind()

    run = Run(rows, fails, batch=chance.choice([7, 100]))
    assert set(run.bad) == poison
    assert sorted(run.written) == sorted(set(rows) - poison)
    assert is_in_each_devices_order(run.written)


def test_a_device_that_sends_only_bad_records_does_not_hold_up_the_others():
    rows = [Row(0, number) for number in range(1000)] + [Row(1, 1000), Row(2, 1001)]
    run = Run(rows, lambda some, _: some[0].device == 0 and BadRecord(), infers=False)
    assert (run.bad, run.written) == (rows[:1000], rows[1000:])
    assert run.calls.index(rows[1000:]) < 15
    assert len(run.calls) < 1020


def test_a_writer_that_may_not_reorder_settles_in_order_and_does_not_halve_again():
    rows = fleet(600, 3)
    bad = set(rows[100:400])
    run = Run(rows, lambda some, _: bad & set(some) and BadRecord(), infers=False, reorders=False)
    assert (run.bad, run.written) == (rows[100:400], rows[:100] + rows[400:])
    assert len(run.calls) < 350


@pytest.mark.parametrize("records_each", [4, 25])
def test_no_call_that_has_returned_is_made_again(records_each):
    rows, stored = fleet(30, 3), []

    def fails(some, call):
        assert len(some) <= 10
        return OSError() if call % 3 == 0 else stored.extend(some)

    Run(rows, fails, batch=10, records_each=records_each, infers=False)
    assert stored == [row for row in rows for _ in range(records_each)]
