"""The benchmark runs to its end. Its figures are timings, so no test judges them."""

import re

from bucketwheel.loadtest.benchmarks import strategies


def test_it_prints_a_figure_for_each_strategy_and_ends_quietly(monkeypatch, capfd):
    monkeypatch.setattr(strategies, "LOADS", strategies.LOADS[:1])
    monkeypatch.setattr(strategies, "STRATEGIES", ["round-robin", "fair"])
    strategies.main()
    output, errors = capfd.readouterr()
    assert re.fullmatch(r"\| Quiet .* \| [\d,]+ \| [\d,]+ \|", output.splitlines()[-1])
    assert not errors
