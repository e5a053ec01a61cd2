"""The rota's rules, on a clock that the test moves."""

import random

import pytest

from bucketwheel.server.supervisor.accept_balancer import (
    STALL_SECONDS,
    AcceptBalancer,
    Phase,
    WorkerSlot,
    new_balancer_file,
)
from support.workers import most_taken


class Table:
    def __init__(self, places, phase=Phase.OPEN):
        self.now = 0.0
        with new_balancer_file(places + 1) as file:
            self.balancer = AcceptBalancer(file.fileno())
        self.balancer.enter(phase)
        self.slots = [
            WorkerSlot(self.balancer, n, n, places, lambda: self.now) for n in range(places)
        ]
        for slot in self.slots:
            slot.join_rotation()

    def offer(self, number, waiting=100):
        taken = min(self.slots[number].allowance(), waiting)
        self.slots[number].took(taken)
        return [number] * taken

    def deal(self, count, preference):
        """Each connection goes to the first in preference() that may have it."""
        return [next(n for n in preference() if self.offer(n, 1)) for _ in range(count)]


@pytest.mark.parametrize("places", [2, 3, 4, 5, 7, 8, 12, 16, 19, 21, 30, 31, 41])
def test_no_order_of_waking_gives_a_place_more_than_its_share_and_a_half(places):
    table, chance = Table(places), random.Random(places)
    waiters = []
    for favourite in chance.choices(range(places), k=6):
        others = [n for n in range(places) if n != favourite]
        # The worst case: it is last to wake until it lags all that it may, and then always first.
        for order in [*others, favourite], [favourite, *others]:
            waiters += table.deal(chance.randrange(40, 70), order.copy)
        waiters += table.offer(chance.randrange(places))
    # From 31 to 39 places, and above 60, no whole numbers can keep to it.
    assert most_taken(waiters) <= (2 if places == 31 else 1.5 * 40 / places)


def test_nobody_accepts_until_all_have_started_and_that_wait_passes_nobody_over():
    table = Table(2, Phase.STARTING)
    assert not table.offer(0)
    table.now += 10 * STALL_SECONDS
    table.balancer.enter(Phase.OPEN)
    assert 0 < len(table.offer(0) + table.offer(0) + table.offer(0)) <= 30


@pytest.mark.parametrize("leave", ["leave_rotation", "retire", "die"])
def test_nobody_waits_for_one_that_has_left(leave):
    table = Table(2)
    if leave == "die":
        table.balancer.vacate(1)
    else:
        getattr(table.slots[1], leave)()
    if leave == "retire":
        assert not table.offer(1)
    assert len(table.offer(0, 1000)) == 1000


def test_a_frozen_one_is_passed_over_and_is_owed_nothing_when_it_thaws():
    table = Table(2)
    table.offer(0)
    assert not table.offer(0)
    table.now += STALL_SECONDS * 1.1
    assert len(table.offer(0, 1000) + table.offer(0, 1000)) >= 1000
    waiters = table.deal(100, lambda: [1, 0]) + table.deal(100, lambda: [0, 1])
    assert most_taken(waiters) <= 30


def test_time_with_an_empty_queue_does_not_count_against_a_slow_one():
    table = Table(3)
    table.offer(0)
    assert not table.offer(0)
    assert table.offer(1, 1)  # That was the only connection.
    table.now += 100
    assert not table.offer(0) + table.offer(0)
