import json

import pytest

from bucketwheel.loadtest.compare.page import render
from bucketwheel.loadtest.compare.recommendation import judge
from bucketwheel.loadtest.compare.report import Report
from bucketwheel.loadtest.compare.results import Contender, Trial

POOL, OBJECT = "thread-pool", "thread-per-object"


def made_up(paradigm, rates, threads=None, **figures):
    figures = {"seconds": 100, "p50": 0.001, "p99": 0.002} | figures
    return Contender(
        paradigm, threads, [Trial(replies_per_second=rate, **figures) for rate in rates]
    )


@pytest.mark.parametrize(
    ("pool", "other", "winner", "within_noise"),
    [
        ([100, 101], [200, 201], OBJECT, False),
        ([200, 201], [100, 101], POOL, False),
        ([100, 101], [103, 104], POOL, True),
        ([100, 101, 160], [150, 200, 201], POOL, True),
        ([100], [120], POOL, True),
        ([100], [130], OBJECT, False),
    ],
)
def test_a_win_needs_every_round_and_a_margin(pool, other, winner, within_noise):
    verdict = judge([made_up(POOL, pool), made_up(OBJECT, other)])
    assert (verdict.flags, verdict.within_noise) == (f"--paradigm {winner}", within_noise)
    assert ("within the noise" in verdict.reason) == within_noise


def test_a_few_replies_more_are_chance():
    verdict = judge([made_up(POOL, [40, 42], seconds=1), made_up(OBJECT, [55, 58], seconds=1)])
    assert (verdict.flags, verdict.within_noise) == (f"--paradigm {POOL}", True)


def test_a_noisy_leader_does_not_hide_a_clear_loss():
    noisy = made_up("thread-per-connection", [90, 210, 220])
    verdict = judge([made_up(POOL, [100, 101, 102]), noisy, made_up(OBJECT, [200, 201, 202])])
    assert verdict.flags == noisy.flags
    assert verdict.within_noise


@pytest.mark.parametrize(("p99", "winner"), [(0.05, OBJECT), (0.006, POOL)])
def test_p99_decides_among_equals(p99, winner):
    verdict = judge([made_up(POOL, [100, 100], p99=p99), made_up(OBJECT, [100, 100])])
    assert verdict.flags == f"--paradigm {winner}"


@pytest.mark.parametrize("where", ["rounds", "curve"])
def test_one_error_rules_out_the_fastest(where):
    pool = made_up(POOL, [900, 900])
    getattr(pool, where).append(Trial(replies_per_second=900, errors={"lost": 1}))
    verdict = judge([pool, made_up(OBJECT, [1, 1])])
    assert verdict.flags == f"--paradigm {OBJECT}"
    assert "thread-pool is ruled out (errors: 1 lost)." in verdict.notes


def test_nothing_is_recommended_if_all_fail():
    assert judge([made_up(POOL, [0]), made_up(OBJECT, [5], errors={"wrong": 2})]).flags is None


@pytest.mark.parametrize(("rate", "flags"), [(300, " --threads 200"), (101, "")])
def test_more_threads_are_recommended_only_if_they_helped(rate, flags):
    capped = made_up(POOL, [100, 100], at_thread_limit=True, thread_limit=64)
    verdict = judge([capped, made_up(POOL, [rate, rate], 200), made_up(OBJECT, [rate, rate])])
    assert verdict.flags == f"--paradigm thread-pool{flags}"


@pytest.mark.parametrize(("share", "said"), [(0.97, True), (0.5, False)])
def test_a_busy_generator_is_named(share, said):
    verdict = judge([made_up(POOL, [1, 1], generator_cpu_share=share), made_up(OBJECT, [1, 1])])
    assert any("bottleneck for thread-pool:" in note for note in verdict.notes) == said


def test_text_from_outside_stays_text(capsys):
    text = "<script>[bold]\x1b[2J"
    contenders = [made_up(POOL, [5, 7]), made_up(OBJECT, [0], errors={"x": 1}, first_error=text)]
    contenders[0].curve = [Trial(replies_per_second=3, offered=3, p50=0.001, p99=0.01)]
    about = {"app": text, "load": text, "machine": "", "devices": 1, "seconds": 1, "rounds": 2}
    report = Report(**about, contenders=contenders, recommendation=judge(contenders))
    page = render(report)
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert page.count("<svg") == 5
    report.show()
    assert r"<script>[bold]\x1b[2J" in capsys.readouterr().out
    assert json.loads(report.to_json())["results"][0]["replies_per_second"] == 6


IDLE = {"waiting_share": 0.01, "cpu_per_reply": 0.0001}


def test_the_rates_of_nearly_idle_servers_are_not_ranked():
    verdict = judge([made_up(POOL, [100, 110], **IDLE), made_up(OBJECT, [150, 160], **IDLE)])
    assert (verdict.flags, verdict.within_noise) == (f"--paradigm {POOL}", True)
    assert "times the replies" not in verdict.reason
    assert any("nearly idle" in note for note in verdict.notes)


def test_p99_chooses_among_nearly_idle_servers():
    late = made_up(POOL, [200, 200], p99=0.05, **IDLE)
    busier = made_up("thread-per-request", [150, 150], p99=0.003, **IDLE)
    assert judge([late, busier, made_up(OBJECT, [100, 100], **IDLE)]).flags.endswith(OBJECT)


@pytest.mark.parametrize(
    "busy", [{"waiting_share": 0.9}, {"cpu_per_reply": 0.009}, {"at_thread_limit": True}]
)
def test_a_server_that_holds_its_devices_back_loses_to_an_idle_one(busy):
    slow = made_up(POOL, [100, 110], **IDLE | busy)
    verdict = judge([slow, made_up(OBJECT, [150, 160], **IDLE)])
    assert (verdict.flags, verdict.within_noise) == (f"--paradigm {OBJECT}", False)
