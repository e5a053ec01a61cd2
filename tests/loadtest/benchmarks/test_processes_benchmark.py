from dataclasses import replace

import pytest

from bucketwheel.loadtest.benchmarks.processes import LOAD, measure


@pytest.mark.slow
def test_each_server_gets_every_round_and_answers_every_device():
    load = replace(LOAD, devices=4, seconds=0.2, warmup=0)
    alone, several = measure("compute", processes=2, rounds=2, load=load)
    assert [len(each.replies_by_device) for each in alone + several] == [4] * 4
    assert all(sum(each.replies for each in rounds) for rounds in (alone, several))
