"""A trace as a picture: a lane for each thread, and in it a box for each turn.

    thread-7  ___[ meter-1 ]   _____[ meter-4 ]      ___ is the id's wait in the bucket table

The size of the picture is bounded, whatever the trace holds. Turns too narrow to tell apart share a
mark, and past `most_lanes` threads share a lane. A note in the picture says when either happens.
"""

import math
import textwrap
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from bucketwheel.clients.text import counted, duration, printable
from bucketwheel.clients.traces import (
    Trace,
    Turn,
    by_thread,
    device_of,
    is_async,
    is_unfinished,
    omissions,
    ran,
    waited,
)

MOST_MARKS = 2000  # Roughly, in all the lanes together. Each takes about 200 bytes.
MOST_SHARED_LANES = 16
LONG_TURN_SHARE = 0.02  # Of the trace's length.
NARROWEST_MARK = 2.0  # This and the sizes below are in pixels.
NARROWEST_PICTURE = 280
LANE_HEIGHT = 26
BOX_HEIGHT = 17
AXIS_HEIGHT = 24
LINE_HEIGHT = 17
CHARACTER_WIDTH = 6.7  # Of the 11 px monospaced font.
TICK_SPACING = 90
LONGEST_TOOLTIP_ID = 64  # Characters.
GREY = "#9aa5b1"
INK = "#111"  # On a device's colour, which is light on any page.


def colour_of(device: str | None) -> str:
    """The same in every picture. Grey stands for a connection that has no device yet."""
    if device is None:
        return GREY
    # Ids that differ only in their last character are the golden angle apart for each step in it.
    stem, last = zlib.crc32(device[:-1].encode(errors="surrogatepass")), ord(device[-1:] or " ")
    return f"hsl({(stem + last * 137.5) % 360:.0f},70%,{(64, 71, 78)[(stem // 360 + last) % 3]}%)"


def draw_lanes(trace: Trace, *, width: int = 960, most_lanes: int = 32) -> str:
    """Return an SVG element for a page. Its labels take the page's colour, and it has no script."""
    if width < NARROWEST_PICTURE or most_lanes < 1:
        raise ValueError(f"width must be at least {NARROWEST_PICTURE}, and most_lanes at least 1")
    threads = by_thread(trace)
    lanes = _lanes(threads, most_lanes, trace["ended_at"] - trace["started_at"])
    longest_label = min(max((len(label) for label, _ in lanes), default=0), width // 28)
    axis = _Axis(trace, left=longest_label * CHARACTER_WIDTH + 12, right=width - 10)
    bottom = AXIS_HEIGHT + max(len(lanes), 1) * LANE_HEIGHT
    shapes = list(axis.draw(bottom))

    cell = NARROWEST_MARK
    if len(trace["turns"]) > MOST_MARKS:
        cell = max(cell, (axis.right - axis.left) * len(lanes) / MOST_MARKS)
    is_merged = False
    for index, (label, turns) in enumerate(lanes):
        marks = _marks(turns, axis, cell)
        is_merged |= any(len(mark.turns) > 1 for mark in marks)
        shapes.append(f'<g transform="translate(0 {AXIS_HEIGHT + index * LANE_HEIGHT})">')
        shapes.append(
            f'<text x="{axis.left - 8:.0f}" y="14" text-anchor="end">'
            f"<title>{_text(label)}</title>{_text(label, longest_label)}</text>"
        )
        shapes.append(_draw_waits(turns, axis, cell))
        shapes.extend(_draw_mark(mark, trace) for mark in marks)
        shapes.append("</g>")

    notes = list(omissions(trace))
    if len(lanes) < len(threads):
        notes.append(f"{len(threads):,} threads share {counted(len(lanes), 'lane')}.")
    if is_merged:
        notes.append(
            "Turns too close to tell apart share a mark. It has the colour of the longest, "
            "and its height is the share of the time that was spent in turns."
        )
    if lanes:
        shapes.append(_draw_key(bottom + LINE_HEIGHT, trace, width))
        bottom += LINE_HEIGHT + 2
    else:
        shapes.append(f'<text x="{axis.left + 8:.0f}" y="{bottom - 9}">No turn ran.</text>')
    for note in notes:
        for line in textwrap.wrap(note, int((width - 8) / CHARACTER_WIDTH)):
            bottom += LINE_HEIGHT
            shapes.append(f'<text x="4" y="{bottom}" opacity=".75">{_text(line)}</text>')
    about = f"{counted(len(trace['turns']), 'turn')} on {counted(len(threads), 'thread')}"
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 8}" '
        f'viewBox="0 0 {width} {bottom + 8}" style="max-width:100%;height:auto" role="img" '
        f'aria-label="{about}, under {_text(trace["paradigm"])}" fill="currentColor" '
        'font-family="ui-monospace, Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="11">\n'
        + "\n".join(shapes)
        + "\n</svg>"
    )


class _Axis:
    """Maps the trace's window to pixels."""

    def __init__(self, trace: Trace, left: float, right: float) -> None:
        self.left, self.right = left, right
        self._trace = trace
        self._start: float = trace["started_at"]
        self._seconds: float = max(trace["ended_at"] - self._start, 1e-6)
        self.scale = (right - left) / self._seconds

    def x(self, time: float) -> float:
        return min(max(self.left + (time - self._start) * self.scale, self.left), self.right)

    def draw(self, bottom: int) -> Iterator[str]:
        least = TICK_SPACING / self.scale
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * each for each in (1, 2, 5, 10) if power * each >= least)
        unit, scale = ("s", 1) if step >= 0.1 else ("ms", 1e3) if step >= 1e-4 else ("us", 1e6)
        for index in range(int(self._seconds / step + 0.001) + 1):
            x = self.left + index * step * self.scale
            anchor = "end" if x > self.right - 20 else "middle"
            label = f"{index * step * scale:g} {unit}" if index else "0"
            yield f'<path d="M{x:.1f} 18V{bottom}" stroke="currentColor" opacity=".15"/>'
            yield f'<text x="{x:.1f}" y="13" text-anchor="{anchor}" opacity=".75">{label}</text>'
        if "complete_until" in self._trace:
            x = self.x(self._trace["complete_until"])
            yield (
                f'<rect x="{x:.1f}" y="18" width="{self.right - x:.1f}" height="{bottom - 18}" '
                'opacity=".1"><title>Not every turn was recorded here</title></rect>'
            )


@dataclass
class _Mark:
    """One turn, or several that are drawn as one."""

    left: float
    right: float
    turns: list[Turn]
    busy: float = 0  # The width that its turns cover.


def _lanes(
    threads: dict[str, list[Turn]], most: int, seconds: float
) -> list[tuple[str, list[Turn]]]:
    """With too many threads, some keep their own lanes: those with a turn that stands out."""
    if len(threads) <= most:
        return list(threads.items())
    longest = {name: max(map(ran, turns)) for name, turns in threads.items()}
    slowest = sorted(longest, key=longest.__getitem__, reverse=True)[: most // 2]
    alone = {name for name in slowest if longest[name] > seconds * LONG_TURN_SHARE}
    lanes = [(name, turns) for name, turns in threads.items() if name in alone]
    rest = [name for name in threads if name not in alone]
    shared = min(most - len(alone), MOST_SHARED_LANES)
    for lane in range(shared):
        names = rest[len(rest) * lane // shared : len(rest) * (lane + 1) // shared]
        label = names[0] if len(names) == 1 else f"{len(names):,} threads"
        lanes.append((label, [turn for name in names for turn in threads[name]]))
    return lanes


def _marks(turns: Sequence[Turn], axis: _Axis, cell: float) -> list[_Mark]:
    """A turn joins the mark before it if they overlap, or if both fit in one cell."""
    marks: list[_Mark] = []
    for turn in sorted(turns, key=lambda turn: turn["started_at"]):
        left, right = axis.x(turn["started_at"]), axis.x(turn["ended_at"])
        last = marks[-1] if marks else None
        if last is None or not (
            left < last.right or (left < last.left + cell and right - left < cell)
        ):
            marks.append(last := _Mark(left, left, []))
        last.busy += max(right - max(left, last.right), 0)
        last.right = max(last.right, right)
        last.turns.append(turn)
    return marks


def _draw_mark(mark: _Mark, trace: Trace) -> str:
    width, height = max(mark.right - mark.left, NARROWEST_MARK), float(BOX_HEIGHT)
    longest = max(mark.turns, key=ran)
    if len(mark.turns) == 1:
        label, tooltip = device_of(longest), _describe(longest, trace)
        detail = f", {_work(longest, trace)}" if is_unfinished(longest, trace) else ""
    else:
        devices = {turn["device"] for turn in mark.turns}
        label = counted(len(mark.turns), "turn")
        tooltip = f"{label} of {counted(len(devices), 'device')}\nlongest: " + _describe(
            longest, trace
        )
        detail = f", longest {device_of(longest)}: {_work(longest, trace)}"
        height = max(BOX_HEIGHT * mark.busy / width, 4)
    if width > 8:
        width -= 1  # So that two turns of one device do not look like one.
    colour = colour_of(longest["device"])
    shape = (
        f'<rect x="{mark.left:.1f}" y="{BOX_HEIGHT + 1 - height:.0f}" width="{width:.1f}" '
        f'height="{height:.0f}" fill="{colour}"><title>{tooltip}</title></rect>'
    )
    room = int((width - 4) / CHARACTER_WIDTH)
    if room >= min(len(label), 8) and height > BOX_HEIGHT - 2:
        if room >= len(label + detail):
            label += detail
        shape += (
            f'<text x="{mark.left + 3:.1f}" y="13.5" fill="{INK}" pointer-events="none">'
            f"{_text(label, room)}</text>"
        )
    return shape


def _describe(turn: Turn, trace: Trace) -> str:
    who = f"{_text(device_of(turn), LONGEST_TOOLTIP_ID)} on {_text(turn['thread'])}"
    wait = f"\nwaited {duration(waited(turn))} in bucket {turn['bucket']:d}"
    return f"{who}\n{_work(turn, trace)}{'' if is_async(turn) else wait}"


def _work(turn: Turn, trace: Trace) -> str:
    if is_unfinished(turn, trace):
        return f"still running after {duration(ran(turn))}"
    if not turn["frames"]:  # A hook other than the message hook, or an early stage.
        return f"ran for {duration(ran(turn))}"
    return f"{counted(turn['frames'], 'frame')} in {duration(ran(turn))}"


def _draw_waits(turns: Sequence[Turn], axis: _Axis, cell: float) -> str:
    """A line under the lane wherever an id that it went on to run was waiting."""
    stretches: list[list[float]] = []
    for left, right in sorted((axis.x(t["inserted_at"]), axis.x(t["started_at"])) for t in turns):
        if right - left < 0.5:
            continue
        if stretches and left < max(stretches[-1][1], stretches[-1][0] + cell):
            stretches[-1][1] = max(stretches[-1][1], right)
        else:
            stretches.append([left, right])
    return _wait_lines("".join(f"M{left:.1f} 21.5H{right:.1f}v-3" for left, right in stretches))


def _wait_lines(path: str) -> str:
    return f'<path d="{path}" fill="none" stroke="currentColor" opacity=".7"/>' if path else ""


def _draw_key(y: int, trace: Trace, width: int) -> str:
    key = (
        f'<rect x="4" y="{y - 9}" width="8" height="10" fill="hsl(210,82%,70%)"/>'
        f'<rect x="12" y="{y - 9}" width="8" height="10" fill="hsl(35,82%,70%)"/>'
        f'<text x="26" y="{y}" opacity=".75">turn, by device</text>'
        + _wait_lines(f"M140 {y - 2.5}h16v-3")
        + f'<text x="162" y="{y}" opacity=".75">wait in the table</text>'
    )
    if width >= 400 and any(turn["device"] is None for turn in trace["turns"]):
        key += (
            f'<rect x="292" y="{y - 9}" width="8" height="10" fill="{GREY}"/>'
            f'<text x="306" y="{y}" opacity=".75">login</text>'
        )
    return key


def _text(text: str, most: int = 200) -> str:
    """Safe in XML and HTML. A long text keeps its end, which is where ids differ."""
    text = printable(text)
    if len(text) > most:
        head = (most - 1) // 3
        text = f"{text[:head]}…{text[len(text) - (most - 1 - head) :]}"
    return escape(text)
