"""The picture of a trace is well formed and small, whatever the trace holds."""

import re
from xml.etree import ElementTree

import pytest

from bucketwheel.clients.lanes import colour_of, draw_lanes
from bucketwheel.clients.trace_page import trace_page
from bucketwheel.clients.traces import summary
from support.admin import AWKWARD_IDS

START = 1_800_000_000.0


def turn(device, thread, start, seconds, wait=0.0):
    times = {"inserted_at": start - wait, "started_at": start, "ended_at": start + seconds}
    fields = {"device": device, "thread": thread, "bucket": 7, "frames": 1}
    return fields | {name: START + time for name, time in times.items()}


def trace(turns, **more):
    window = {"started_at": START, "ended_at": START + 2}
    return window | {"turns": turns, "paradigm": "thread-pool", "dropped": 0} | more


def lanes_of(svg):
    """Each lane's label, and its element."""
    groups = ElementTree.fromstring(svg).findall("{*}g")
    return [(each.find("{*}text/{*}title").text, each) for each in groups]


def test_turns_and_waits_are_drawn_to_scale_in_their_threads_lanes():
    turns = [turn("a", "thread-10", 0, 1), turn("b", "thread-9", 1, 0.5, wait=0.5)]
    (first_name, first), (second_name, second) = lanes_of(draw_lanes(trace(turns)))
    assert (first_name, second_name) == ("thread-9", "thread-10")
    a, b = second.find("{*}rect"), first.find("{*}rect")
    left, middle = float(a.get("x")), float(b.get("x"))
    assert float(a.get("width")) == pytest.approx(middle - left, abs=1.2)
    assert float(b.get("width")) == pytest.approx((middle - left) / 2, abs=1.2)
    assert a.get("fill") == colour_of("a") != colour_of("b") == b.get("fill")
    assert b.find("{*}title").text == "b on thread-9\n1 frame in 500 ms\nwaited 500 ms in bucket 7"
    wait = re.match(r"M([\d.]+) [\d.]+H([\d.]+)", first.find("{*}path").get("d"))
    assert list(map(float, wait.groups())) == pytest.approx([(left + middle) / 2, middle], abs=0.2)
    assert second.find("{*}path") is None


def test_any_text_stays_text():
    hostile = '"><script>alert(1)</script>&\0'
    turns = [turn(id, id, 0, 2) for id in [*AWKWARD_IDS, hostile]]
    recorded = trace(turns, paradigm=hostile, missing=[{"node": hostile, "error": hostile}])
    svg = draw_lanes(recorded)
    tags = {each.tag.partition("}")[2] for each in ElementTree.fromstring(svg.encode()).iter()}
    assert tags == {"svg", "g", "text", "title", "rect", "path"}
    page = trace_page(recorded)
    assert "<script" not in page and page.replace("\n", "").isprintable()


@pytest.mark.parametrize("threads", [1, 30, 10_000])
def test_a_flood_stays_small_and_a_stuck_turn_stays_visible(threads):
    turns = [
        turn(f"meter-{n % 999}", f"thread-{n % threads}", n / 5000, 2e-6, wait=n % 3 / 500)
        for n in range(10_000)
    ]
    svg = draw_lanes(trace([*turns, turn("stuck", "thread-5000x", -8, 10)]))
    lanes = dict(lanes_of(svg))
    assert len(svg) < 500_000 and len(lanes_of(svg)) <= 32
    assert "stuck, still running after 10.0 s" in lanes["thread-5000x"].itertext()
    counts = re.findall(r"<title>(?:([\d,]+) turns of|meter-)", svg)
    assert sum(int(count.replace(",", "") or 1) for count in counts) == len(turns)
    assert ("10,001 threads share 17 lanes" in svg) == (threads == 10_000)


def test_the_page_says_what_is_left_out_and_fetches_nothing():
    turns = [turn("a", "thread-1", n / 1000, 1e-4) for n in range(500)]
    absent = [{"node": "s/2", "error": "it left"}]
    page = trace_page(trace(turns, dropped=1500, complete_until=START + 0.5, missing=absent))
    assert "1,500 turns did not fit in the recording, so only the first 500 ms is complete" in page
    assert "The turns of s/2 are missing: it left." in page
    assert "Close-up" in page and "light dark" in page
    assert not re.search(r"src=|href=|url\(|@import", page)


def test_an_empty_trace_says_so():
    assert "No turn ran." in draw_lanes(trace([]), width=300)
    assert "no thread ran a frame" in trace_page(trace([]))


def test_the_summary_counts_async_calls_apart():
    turns = [
        turn(None, "thread-1", 0, 0.25),
        turn("a", "thread-1", 0.5, 0.5, wait=0.25),
        turn("b", "thread-2", 0.75, 0.125),
        turn("b", "async-hooks", 0.75, 1.25),
    ]
    lines = dict(summary(trace(turns)))
    assert lines["Turns"] == "3, with 4 frames of 2 devices"
    assert lines["Threads"] == "2, and at most 2 in a turn at once"
    assert lines["Wait in table"] == "p50 0 us, p99 250 ms, longest 250 ms"
    assert lines["Longest"] == "b on async-hooks: 1.2 s, and still running"
