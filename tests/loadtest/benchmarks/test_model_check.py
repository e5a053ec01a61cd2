from statistics import fmean

import pytest

from bucketwheel.loadtest.benchmarks import model_check
from bucketwheel.loadtest.benchmarks.model_check import CHECKED, Result, measure
from bucketwheel.loadtest.benchmarks.model_load import ideal_times, make_trace


def test_a_long_trace_on_ideal_threads_takes_the_predicted_time():
    case = CHECKED[2]
    times = ideal_times(make_trace(case.queue, 2000, seed=1), case.threads)
    assert fmean(times) == pytest.approx(case.predicted, rel=0.03)


def test_real_servers_answer_every_request_and_never_beat_ideal_threads():
    for result in measure([CHECKED[0], CHECKED[4]], seconds=0.5):
        assert result.samples == 20
        assert result.measured > result.ideal


@pytest.mark.parametrize(("slower", "status"), [(1.1, 0), (1.2, 1), (0.8, 1)])
def test_the_check_fails_beyond_the_tolerance(monkeypatch, slower, status):
    def measured(cases, seconds):
        return [Result(case, 1, 0, case.predicted * slower, 0) for case in cases]

    monkeypatch.setattr(model_check, "measure", measured)
    monkeypatch.setattr(model_check, "draw", lambda results, path: None)
    assert model_check.main() == status
