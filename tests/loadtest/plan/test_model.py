import heapq
import math
import random
from dataclasses import asdict, replace
from fractions import Fraction
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from bucketwheel.loadtest.plan.model import NoAnswer, Queue, SteadyState, predict
from bucketwheel.loadtest.plan.search import fewest_threads


def queue(arrival_rate, service_time, threads=1, capacity=None, cpu_share=0.0):
    return Queue(**locals())


def state_chances(q):
    """Straight from the balance equations, in exact arithmetic."""
    weights = [Fraction(1)]
    for present in range(1, q.capacity + 1):
        working = min(present, q.threads, 1 / Fraction(q.cpu_share) if q.cpu_share else math.inf)
        weights.append(weights[-1] * Fraction(q.arrival_rate) * Fraction(q.service_time) / working)
    total = sum(weights)
    return [float(weight / total) for weight in weights]


def simulated_waits(q, arrivals=150_000):
    chance, now, waits = random.Random(1), 0.0, []
    free_at, leaving = [0.0] * q.threads, []
    for _ in range(arrivals):
        now += chance.expovariate(q.arrival_rate)
        while leaving and leaving[0] <= now:
            heapq.heappop(leaving)
        if len(leaving) < (q.capacity or math.inf):
            start = max(now, free_at[0])
            end = start + chance.expovariate(1 / q.service_time)
            heapq.heapreplace(free_at, end)
            heapq.heappush(leaving, end)
            waits.append(start - now)
    return sorted(waits)


def test_the_values_that_octave_publishes():
    bounded = predict(queue(3, 0.5, 2, 5))  # Its published digits are cut off, not rounded.
    assert bounded.drop_probability == approx(0.085113, abs=1e-6)
    assert bounded.mean_in_system == approx(2.00595, abs=5e-6)
    assert bounded.mean_wait == approx(0.230857, abs=1e-6)
    assert predict(queue(1, 1, 1, 10)).mean_in_system == 5
    unbounded = predict(queue(9, 0.2, 2))
    assert unbounded.mean_in_queue == approx(7.674, abs=5e-4)
    assert unbounded.mean_time == approx(1.053, abs=5e-4)


@pytest.mark.parametrize("rate", [0.125, 3, 4, 12, 500])
def test_against_brute_force(rate):
    for threads, places in product([1, 3, 8], [0, 1, 25]):
        q = queue(rate, 0.25, threads, threads + places)
        chances, got = state_chances(q), predict(q)
        accepted = sum(chances[:-1])
        in_system = sum(n * p for n, p in enumerate(chances))
        in_queue = sum(n * p for n, p in enumerate(chances[threads:]))
        assert asdict(got) == approx(
            {
                "drop_probability": chances[-1],
                "effective_rate": rate * accepted,
                "utilisation": (in_system - in_queue) / threads,
                "mean_in_system": in_system,
                "mean_in_queue": in_queue,
                "mean_time": in_system / (rate * accepted),
                "mean_wait": in_queue / (rate * accepted),
                "p99_wait": got.p99_wait,
            },
            rel=1e-9,
            abs=0,
        )
        x = threads / 0.25 * got.p99_wait
        later = sum(
            p / accepted * math.exp(-x) * x**gone / math.factorial(gone)
            for ahead, p in enumerate(chances[threads:-1])
            for gone in range(ahead + 1)
        )
        assert later == approx(0.01) if got.p99_wait else later <= 0.01


@pytest.mark.parametrize(
    "q", [queue(3, 0.5, 2, 5), queue(1, 1, 1, 10), queue(30, 0.5, 4, 20), queue(5, 0.2, 2)]
)
def test_p99_wait_is_that_of_accepted_arrivals_in_a_simulation(q):
    waits = simulated_waits(q)
    assert predict(q).p99_wait == approx(waits[len(waits) * 99 // 100], rel=0.04)


@pytest.mark.parametrize("capacity", [10, 10**6, 10**12])
def test_load_exactly_one(capacity):
    got = predict(queue(50, 0.02, 1, capacity))
    assert got.drop_probability == approx(1 / (capacity + 1), rel=1e-14, abs=0)
    assert got.mean_in_system == approx(capacity / 2, rel=1e-14)
    if capacity > 10:  # The queue's length is uniform.
        assert got.p99_wait == approx(0.99 * capacity * 0.02, rel=1e-4)


@pytest.mark.parametrize("rate", [math.nextafter(1, 0), math.nextafter(1, 2)])
def test_a_load_beside_one_loses_no_precision(rate):
    assert asdict(predict(queue(rate, 1, 1, 100))) == approx(asdict(predict(queue(1, 1, 1, 100))))


@pytest.mark.parametrize("rate", [9_900, 10_000, 10_500])
def test_ten_thousand_threads_against_logarithms(rate):
    logs = [n * math.log(rate) - math.lgamma(n + 1) for n in range(10_001)]
    logs += [logs[-1] + n * math.log(rate / 10_000) for n in range(1, 2_001)]
    top = max(logs)
    weights = [math.exp(each - top) for each in logs]
    got = predict(queue(rate, 1, 10_000, 12_000))
    assert got.drop_probability == approx(weights[-1] / sum(weights), rel=1e-8, abs=0)
    assert got.mean_in_system == approx(sum(n * w for n, w in enumerate(weights)) / sum(weights))


@pytest.mark.parametrize("q", [queue(9, 0.2, 2), queue(9_990, 1, 10_000), queue(0.99999, 1)])
def test_a_huge_capacity_is_as_good_as_none(q):
    assert asdict(predict(replace(q, capacity=10**12))) == approx(asdict(predict(q)), rel=1e-4)


def test_a_huge_overloaded_queue_stays_full():
    got = predict(queue(20_000, 1, 10_000, 10**12))
    assert (got.drop_probability, got.effective_rate, got.utilisation) == approx((0.5, 10_000, 1))
    assert (got.mean_wait, got.p99_wait) == approx((1e8, 1e8), rel=1e-5)


@given(
    st.floats(1e-9, 1e9),
    st.floats(1e-9, 1e9),
    st.integers(1, 2_000),
    st.integers(0, 10**11),
    st.floats(0, 1),
    st.floats(0, 1e9),
)
def test_every_accepted_value_gives_sane_chances(rate, time, threads, places, share, wait):
    state = SteadyState(queue(rate, time, threads, threads + places, share))
    assert 0 <= state.drop_probability <= 1
    assert 0 <= state.waiting.share_longer_than(wait) <= 1 + 1e-12


@pytest.mark.parametrize("q", [queue(50, 0.02), queue(10, 0.3, 3), queue(11, 0.3, 3)])
def test_an_unbounded_queue_at_load_one_or_more_has_no_answer(q):
    with pytest.raises(NoAnswer, match=f"overloaded.* at least {q.threads + 1} threads"):
        predict(q)


@pytest.mark.parametrize(
    ("q", "p99", "drop"),
    [
        (queue(1, 0.001), 1, None),
        (queue(200, 0.1), 0.05, None),
        (queue(200, 0.1), 0, None),
        (queue(200, 0.1, 1, 40), None, 0.001),
        (queue(200, 0.1, 1, 40), 0.01, 0.2),
        (queue(200, 0.1, 1, 40), 5, 0.01),
        (queue(200, 0.1, 1, None, 0.03), 0.05, None),
    ],
)
def test_the_search_agrees_with_trying_each_number(q, p99, drop):
    def meets(candidate):
        got = candidate.is_stable and predict(candidate)
        return got and (p99 is None or got.p99_wait <= p99) and got.drop_probability <= (drop or 1)

    wanted = next(each for n in range(1, 41) if meets(each := replace(q, threads=n)))
    assert fewest_threads(q, p99_wait=p99, drop=drop) == wanted


def test_the_search_reaches_past_ten_thousand_threads():
    found = fewest_threads(queue(10_000, 1), p99_wait=0.01)
    fewer = replace(found, threads=found.threads - 1)
    assert predict(found).p99_wait <= 0.01 < predict(fewer).p99_wait


def test_the_search_names_what_stands_in_the_way():
    with pytest.raises(NoAnswer, match="capacity of 5"):
        fewest_threads(queue(200, 0.1, 1, 5), drop=0.01)
    with pytest.raises(NoAnswer, match=r"keeps up.*GIL.* at most 100 a second"):
        fewest_threads(queue(200, 0.02, cpu_share=0.5), p99_wait=1)
    with pytest.raises(NoAnswer, match=r"meets the target.*than 2 cannot help"):
        fewest_threads(queue(90, 0.02, cpu_share=0.5), p99_wait=0.001)
    with pytest.raises(NoAnswer, match="ends at 1,000,000"):
        fewest_threads(queue(1e9, 1), p99_wait=1)


@pytest.mark.parametrize(("threads", "share"), [(2, 0.3), (4, 0.3), (20, 0.3), (20, 0.25), (9, 1)])
def test_the_gil_caps_the_rate_of_departures(threads, share):
    q = queue(12, 0.25, threads, 30, share)
    chances, got = state_chances(q), predict(q)
    assert got.drop_probability == approx(chances[-1])
    assert got.mean_in_system == approx(sum(n * p for n, p in enumerate(chances)))
    assert got.effective_rate <= 1 / (0.25 * share)
