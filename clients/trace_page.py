"""A trace as one HTML page that needs no script and no other file."""

import time
from html import escape

from bucketwheel.clients.lanes import draw_lanes
from bucketwheel.clients.text import duration, printable
from bucketwheel.clients.traces import Trace, ran, summary

WIDTH = 1120
MOST_LANES = 64
CLOSE_UP_TURNS = 40
LEAST_ZOOM = 4  # A close-up that enlarges less than this is left out.

STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: 0 }
h2 { font-size: 1.15rem; margin: 2rem 0 .3rem }
p { margin: .2rem 0 .8rem; opacity: .75 }
th { text-align: left; vertical-align: top; padding-right: 1.5rem; white-space: nowrap }
.wide { overflow-x: auto }
svg { min-width: 50rem }
"""


def trace_page(trace: Trace) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(trace["started_at"]))
    title = _text(f"Trace of {trace['paradigm']}")
    rows = "".join(f"<tr><th>{label}<td>{_text(text)}\n" for label, text in summary(trace))
    sections = _section("All threads", "Point at a turn for its device, bucket and times.", trace)
    if close_up := _close_up(trace):
        offset = duration(close_up["started_at"] - trace["started_at"])
        length = duration(close_up["ended_at"] - close_up["started_at"])
        sections += _section("Close-up", f"{length}, from {offset} into the trace.", close_up)
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>{title}</title>\n<style>{STYLE}</style>\n"
        f"<h1>{title}</h1>\n<p>{_text(when)}</p>\n<table>\n{rows}</table>\n{sections}</html>\n"
    )


def _section(heading: str, caption: str, trace: Trace) -> str:
    picture = draw_lanes(trace, width=WIDTH, most_lanes=MOST_LANES)
    return f'<h2>{heading}</h2>\n<p>{caption}</p>\n<div class="wide">{picture}</div>\n'


def _close_up(trace: Trace) -> Trace | None:
    """A stretch from the middle of the complete part, short enough to show each turn."""
    end = trace.get("complete_until", trace["ended_at"])
    turns = sorted(
        (turn for turn in trace["turns"] if trace["started_at"] <= turn["started_at"] < end),
        key=lambda turn: turn["started_at"],
    )
    if len(turns) < 2 * CLOSE_UP_TURNS:
        return None
    chosen = turns[len(turns) // 2 :][:CLOSE_UP_TURNS]
    usual = sorted(map(ran, chosen))[CLOSE_UP_TURNS // 2]
    start, end = chosen[0]["started_at"], min(chosen[-1]["started_at"] + usual, end)
    if (end - start) * LEAST_ZOOM > trace["ended_at"] - trace["started_at"]:
        return None
    shown = [t for t in trace["turns"] if t["started_at"] < end and t["ended_at"] > start]
    window = {"started_at": start, "ended_at": end}
    return window | {"turns": shown, "paradigm": trace["paradigm"], "dropped": 0}


def _text(text: str) -> str:
    return escape(printable(text))
