"""The bucket table as a ring, with a hand for each index. No I/O, and no text from a device."""

import math
from collections import Counter

SIZE = 260
OUTER, INNER = 104, 78
MOST_SEGMENTS = 128  # With more buckets than this, neighbours share a segment.
HANDS = {"fetch": (INNER - 3, INNER - 17), "insertion": (OUTER + 3, OUTER + 17)}  # Tip and base.


def draw_ring(buckets: int, fetch_index: int, insertion_index: int, turns: Counter[int]) -> str:
    """`turns` has how many passed through each bucket lately, which shades it."""
    segments = min(buckets, MOST_SEGMENTS)
    traffic: Counter[int] = Counter()
    for bucket, count in turns.items():
        traffic[bucket % buckets * segments // buckets] += count
    most = max(traffic.values(), default=1)
    waiting = insertion_index - fetch_index
    holding = {
        index % buckets * segments // buckets
        for index in range(fetch_index, fetch_index + min(waiting, buckets))
    }
    shapes = []
    for segment in range(segments):
        kind = "holding" if segment in holding else "used" if traffic[segment] else "idle"
        opacity = 0.25 + 0.55 * traffic[segment] / most if kind == "used" else 1
        path = _arc((segment + 0.08) / segments, (segment + 0.92) / segments)
        shapes.append(f'<path class="{kind}" opacity="{opacity:.2f}" d="{path}"/>')
    for name, index in ("fetch", fetch_index), ("insertion", insertion_index):
        tip, base = HANDS[name]
        angle = (index % buckets + 0.5) / buckets * 360
        shapes.append(
            f'<path class="{name}" transform="rotate({angle:.1f})" d="M0 -{tip}L-7 -{base}h14z"/>'
        )
    return (
        f'<svg viewBox="{-SIZE // 2} {-SIZE // 2} {SIZE} {SIZE}" role="img" text-anchor="middle" '
        f'aria-label="A ring of {buckets:,} buckets" fill="currentColor">{"".join(shapes)}'
        f'<text y="4" font-size="30">{waiting:,}</text>'
        '<text y="24" font-size="12" opacity=".7">waiting</text></svg>'
    )


def _arc(start: float, end: float) -> str:
    """From and to these shares of a turn, clockwise from the top."""

    def point(share: float, radius: int) -> str:
        angle = share * math.tau
        return f"{radius * math.sin(angle):.1f} {-radius * math.cos(angle):.1f}"

    is_long = int(end - start > 0.5)
    return (
        f"M{point(start, OUTER)}A{OUTER} {OUTER} 0 {is_long} 1 {point(end, OUTER)}"
        f"L{point(end, INNER)}A{INNER} {INNER} 0 {is_long} 0 {point(start, INNER)}z"
    )
