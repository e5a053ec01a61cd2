"""What `top` works out and draws."""

import copy
import io

import pytest
from rich.cells import cell_len
from rich.console import Console

from bucketwheel.clients.admin import AdminClient
from bucketwheel.clients.text import duration
from bucketwheel.clients.trends import Sample, Trends
from bucketwheel.server.cli.dashboard import draw, sparkline
from support.admin import AWKWARD_IDS
from support.apps import echo_app


@pytest.fixture
def trends(serve, tmp_path):
    """Two seconds of a server with a past: 100 quick frames, after a million slow ones."""
    serve(echo_app(), data_dir=tmp_path, threads=4)
    admin = AdminClient(tmp_path)
    status, before = admin.status() | {"uptime_seconds": 10}, admin.histograms()
    before["handler_time"][100] = 1_000_000
    after = copy.deepcopy(before)
    after["handler_time"][3] = 100
    later = {"uptime_seconds": 12, "frames": 100, "handler_seconds": 1, "running_seconds": 3}
    later |= {"stuck_handlers": 1, "stuck": [{"device": "[b]\x1b", "seconds": 3, "where": "a:1"}]}
    busiest = [{"id": id, "rate": 5, "waiting": 0, "frames": 9, "peer": "p"} for id in AWKWARD_IDS]
    trends = Trends(Sample(status, before, []))
    trends.add(Sample(status | later, after, busiest))
    return trends


def test_rates_and_percentiles_are_of_the_last_interval(trends):
    assert (list(trends.series["frames"]), list(trends.series["utilisation"])) == ([50], [0.5])
    assert trends.times["handler_time"]["p99"] < 2e-6


def test_a_restart_makes_no_false_rate(trends):
    latest = trends.latest
    trends.add(Sample(latest.status | {"uptime_seconds": 1, "frames": 0}, latest.histograms, []))
    assert list(trends.series["frames"]) == [50]


def test_ids_stay_text(trends):
    text = draw(trends, Console(width=120), 40).plain
    assert "[bold red]x[/] [/nothing] :smile: {pid}" in text
    assert r"[b]\x1b" in text
    assert text.replace("\n", "").isprintable()


def test_it_fits_any_terminal(trends):
    for width, height in (1, 1), (20, 5), (40, 12), (80, 24), (300, 100):
        lines = draw(trends, Console(width=width), height).plain.split("\n")
        assert len(lines) <= height
        assert max(map(cell_len, lines)) <= width


def test_a_terminal_without_unicode_gets_ascii_bars(trends):
    console = Console(file=io.TextIOWrapper(io.BytesIO(), "ascii"), width=80)
    assert "50  #" in draw(trends, console, 24).plain


def test_a_sparkline_starts_from_zero():
    assert sparkline([0, 1, 50, 100], 1) == "▁▂▅█"
    assert sparkline([0, 0], 1) == "▁▁"


def test_durations():
    seconds = None, 0, 2.5e-6, 0.0009996, 0.25, 0.9999, 61, 7260, 90000
    shown = "-", "0 us", "2.5 us", "1 ms", "250 ms", "1.0 s", "1m 01s", "2h 01m", "1d 1h"
    assert tuple(map(duration, seconds)) == shown


@pytest.mark.parametrize("width", [50, 80, 200])
@pytest.mark.parametrize("middle", ["x" * 300, "界" * 300])
def test_a_long_id_keeps_both_ends(trends, width, middle):
    trends.latest.busiest[0]["id"] = f"north/{middle}/meter-17"
    lines = draw(trends, Console(width=width), 40).plain.splitlines()
    (line,) = [each for each in lines if each.startswith("north/")]
    assert "/meter-17" in line and cell_len(line) <= width
