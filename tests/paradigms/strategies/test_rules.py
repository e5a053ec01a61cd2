"""Each strategy's rule, on a simulated clock."""

import gc
import itertools
import random
import weakref
from collections import Counter

import pytest

from bucketwheel.paradigms.strategies import STRATEGIES, Tuning, fair
from bucketwheel.paradigms.strategies.chain import Segment, chart, envelope_slopes
from bucketwheel.paradigms.strategies.min_latency import output_costs
from bucketwheel.paradigms.strategies.ranking import Ranking
from support.simulation import Device, Figures, Simulation


@pytest.fixture(autouse=True)
def no_strategy_fails(caplog):
    """One that did would be replaced by round robin, and could pass for working."""
    yield
    assert not caplog.get_records("call")


@pytest.mark.parametrize("strategy", ["round-robin", "fair", "min-latency", "min-cost", "chain"])
def test_backlogged_devices_counts_differ_by_at_most_one_turn(strategy):
    simulation = Simulation(strategy)
    counts = dict.fromkeys("abcde", 0)
    for extra, id in enumerate(counts):
        simulation.send(id, 20 + 10 * extra)
    for id in simulation.run(100):
        counts[id] += 1
        assert max(counts.values()) - min(counts.values()) <= 1


def test_fair_gives_a_group_of_5_the_share_of_a_group_of_500():
    simulation = Simulation("fair")
    for group, size in [("large", 500), ("small", 5)]:
        for number in range(size):
            simulation.send((group, number), 200, group=group)
    turns = Counter(simulation.run(1000))
    assert [turns["small", number] for number in range(5)] == [100] * 5
    assert [turns["large", number] for number in range(500)] == [1] * 500


@pytest.mark.parametrize("flooders", [3, 500])
def test_fair_serves_a_quiet_device_next_however_many_flood(flooders):
    simulation = Simulation("fair")
    for number in range(flooders):
        simulation.send(number, 100)
    for _ in range(3):
        simulation.run(flooders + 1)
        simulation.send("quiet")
        assert simulation.run(1) == ["quiet"]


def test_fair_does_not_take_a_flooder_for_new_when_its_turn_ends():
    strategy = STRATEGIES["fair"](Tuning())
    flooders, quiet = [Device(number, 1) for number in range(20)], Device("quiet", 1)
    for each in flooders:
        strategy.add(each, 0)
    for each in [strategy.pick(0) for _ in flooders]:  # All of them run at once.
        strategy.add(each, 60)
    strategy.add(quiet, 60)
    assert strategy.pick(60) is quiet


def test_fair_keeps_a_group_apart_from_a_device_of_the_same_name():
    simulation = Simulation("fair")
    simulation.send("a", 9, group="north")
    simulation.send("b", 9, group="north")
    simulation.send("north", 9)
    assert simulation.run(8).count("north") == 4


def test_fair_forgets_departed_groups(monkeypatch):
    monkeypatch.setattr(fair, "GROUPS_REMEMBERED", 10)
    strategy = fair.Fair(Tuning())
    groups = weakref.WeakSet()
    for number in range(100):
        group = frozenset([number])
        groups.add(group)
        strategy.add(Device("meter", 1, group=group), 0)
        strategy.pick(0)
    gc.collect()
    assert len(groups) == 10


def test_priority_is_strict_without_ageing_and_equals_take_turns():
    simulation = Simulation("priority", ageing=0)
    for id, priority in [("l", -1), ("m", 0.5), ("n", 0.5), ("h", 9)]:
        simulation.send(id, 3, priority=priority)
    assert "".join(simulation.run()) == "hhhmnmnmnlll"


def test_priority_with_ageing_starves_nobody():
    simulation = Simulation("priority", ageing=0.5)
    simulation.send("low", priority=0)
    simulation.send("high", 100, priority=10)
    assert simulation.run().index("low") == 20


@pytest.mark.parametrize("seed", range(5))
def test_deadline_has_the_least_maximum_lateness(seed):
    choose = random.Random(seed)
    simulation = Simulation("deadline")
    due = {}
    for id in range(6):
        simulation.now += choose.randint(0, 3)
        deadline = choose.randint(0, 12)
        due[id] = simulation.now + deadline
        simulation.send(id, deadline=deadline)
    start = simulation.now

    def lateness(order):
        return max(start + place - due[id] for place, id in enumerate(order, 1))

    order = simulation.run()
    assert lateness(order) == min(map(lateness, itertools.permutations(due)))
    assert [due[id] for id in order] == sorted(due.values())


def test_devices_without_a_deadline_take_turns_last():
    simulation = Simulation("deadline")
    for id, deadline in [("a", None), ("b", None), ("c", 1e9), ("d", 0)]:
        simulation.send(id, 2, deadline=deadline)
    assert "".join(simulation.run()) == "ddccabab"


def test_biggest_queue_always_picks_a_maximum_while_mailboxes_grow():
    choose = random.Random(0)
    simulation = Simulation("biggest-queue")
    for _ in range(1000):
        simulation.send(choose.randrange(20), choose.randint(1, 3))
        backlogs = {id: device.backlog for id, device in simulation.devices.items()}
        assert backlogs[simulation.turn()[0]] == max(backlogs.values())


def test_output_cost_divides_each_cost_by_the_selectivities_from_there_on():
    stages = [Figures(1, 0.5), Figures(2, 0.25), Figures(3, 1)]
    assert output_costs(stages) == [1 / 0.125 + 2 / 0.25 + 3, 2 / 0.25 + 3, 3]


@pytest.mark.parametrize("costs", [(1, 2, 3), (5, 1, 1), (1, 1, 7)])
def test_min_latency_equals_the_brute_force_optimum(costs):
    starts = (0, 1, 0, 2)  # The stage that each device's one item waits for.

    def least_total(places):
        left = [each for each, stage in enumerate(places) if stage < len(costs)]
        return min(
            (
                costs[places[each]] * len(left)
                + least_total((*places[:each], places[each] + 1, *places[each + 1 :]))
                for each in left
            ),
            default=0,
        )

    def total(strategy):
        simulation = Simulation(strategy, [Figures(cost) for cost in costs])
        for id, stage in enumerate(starts):
            simulation.send(id, stage=stage)
        simulation.run()
        return sum(left_at for _, _, left_at in simulation.finished)

    assert total("min-latency") == least_total(starts) < total("round-robin")


def test_min_cost_makes_m_calls_for_n_frames_through_m_batch_stages():
    simulation = Simulation("min-cost", [Figures(batch=100)] * 4)
    simulation.send("meter", 100)
    assert len(simulation.run()) == 4
    assert len(simulation.finished) == 100


def test_min_cost_takes_the_whole_backlog_through_a_plain_stage_before_a_batch():
    simulation = Simulation("min-cost", [Figures(), Figures(batch=100)])
    simulation.send("meter", 30)
    assert [simulation.turn()[1] for _ in range(31)] == [0] * 30 + [1]


def test_min_cost_moves_on_while_frames_keep_coming():
    simulation = Simulation("min-cost", [Figures(), Figures(batch=100)])
    for _ in range(10):
        simulation.send("meter")
        simulation.turn()
    assert simulation.finished


def test_chain_ranks_by_the_lower_envelope():
    points = [(0, 1), (1, 0.5), (4, 0.25), (6, 0)]
    segments = [Segment(b[0] - a[0], a[1] - b[1]) for a, b in itertools.pairwise(points)]
    assert list(chart([Figures(1, 0.5), Figures(6, 0.5), Figures(8, 1)])) == segments
    assert envelope_slopes(segments) == pytest.approx([0.5, 0.1, 0.1])


def test_a_burst_peaks_lower_under_chain_than_under_round_robin():
    def peak(strategy):
        sizes = (1, 0.2)
        simulation = Simulation(strategy, [Figures(1, 0.2), Figures(5, 1)])
        held = []
        for _ in range(50):
            while len(held) <= simulation.now and len(held) < 20:  # A frame each second.
                simulation.send("meter")
                items = simulation.devices["meter"].runnable
                held.append(sum(size * count for size, count in zip(sizes, items, strict=True)))
            simulation.run(1)
        return max(held)

    assert peak("chain") == pytest.approx(1 + 19 * 0.2)
    assert peak("round-robin") > 15


@pytest.mark.parametrize("strategy", ["min-latency", "min-cost", "chain"])
@pytest.mark.parametrize(("cost", "selectivity"), [(0, 1), (1, 0), (0, 0)])
def test_a_cost_or_selectivity_of_zero_is_harmless(strategy, cost, selectivity):
    simulation = Simulation(strategy, [Figures(cost, selectivity)] * 50)
    for stage in (49, 20, 0):
        simulation.send("meter", stage=stage)
    simulation.run()
    assert len(simulation.finished) == 3


@pytest.mark.parametrize("strategy", ["priority", "deadline", "biggest-queue"])
def test_devices_past_max_wait_get_every_fourth_turn(strategy):
    def turns(max_wait):
        simulation = Simulation(strategy, max_wait=max_wait)
        for id in "abc":
            simulation.send(id)
        simulation.send("H", 100, priority=1, deadline=0)
        return "".join(simulation.run(16))

    assert turns(max_wait=5) == "HHHHHHaHHHbHHHcH"
    assert turns(max_wait=0) == "H" * 16


def test_max_wait_reaches_an_item_that_is_left_in_a_buffer():
    def finished(max_wait):
        simulation = Simulation("chain", [Figures(1, 0.1), Figures(5)], max_wait=max_wait)
        simulation.send("meter", 100)
        simulation.run(8)
        return len(simulation.finished)

    assert (finished(max_wait=0), finished(max_wait=5)) == (0, 1)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_random_arrivals_and_overdue_turns_lose_nothing(strategy):
    choose = random.Random(0)
    simulation = Simulation(strategy, [Figures(1, 0.5), Figures(2, batch=3)], max_wait=9, ageing=1)
    for _ in range(500):
        id = choose.randrange(30)
        simulation.send(id, group=id % 4 or None, priority=id % 3, deadline=id % 5 or None)
        simulation.run(choose.randint(0, 3))
    simulation.run()
    assert len(simulation.finished) == 500


def test_a_ranking_does_not_grow_with_items_that_were_moved_or_removed():
    ranking = Ranking()
    for number in range(1000):
        ranking.put("moved", -number)
        ranking.put(number, number)
        ranking.remove(number)
    assert len(ranking) == 1
    assert ranking.pop() == "moved"


@pytest.mark.parametrize("rank_of", [float, lambda n: 2**53 + n - 5, lambda n: (n % 3, str(n))])
def test_a_ranking_matches_a_stable_sort(rank_of):
    choose, ranking, model = random.Random(1), Ranking(), {}
    for _ in range(3000):
        item, action = choose.randrange(60), choose.random()
        if action < 0.6:
            model.pop(item, None)
            model[item] = rank_of(choose.randrange(10))
            ranking.put(item, model[item])
        elif action < 0.8 and item in model:
            del model[item]
            ranking.remove(item)
        elif model:
            del model[first := min(model, key=model.get)]
            assert ranking.pop() == first
        assert len(ranking) == len(model)
