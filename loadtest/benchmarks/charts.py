"""Results as small SVG files: a panel of bars for each load, with the paradigms in colour."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bucketwheel.loadtest.benchmarks.contenders import FLOOR, PARADIGMS
from bucketwheel.loadtest.benchmarks.queues import TABLE
from bucketwheel.loadtest.benchmarks.tables import figure

OURS = (TABLE, *(each.name for each in PARADIGMS))
LEADING = (TABLE, PARADIGMS[0].name)


def draw(path: Path, unit: str, panels: Mapping[str, Mapping[str, float]]) -> None:
    """Every panel starts at zero and has its own scale."""
    labels = list(dict.fromkeys(label for panel in panels.values() for label in panel))
    # Text stays text and ids stay the same, which keeps the file and its changes small.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        size = (max(1.8 + 1.7 * len(panels), 6), 0.8 + 0.23 * len(labels))
        chart = Figure(figsize=size, layout="constrained")
        row = chart.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, panel) in zip(row, panels.items(), strict=True):
            places, values = [labels.index(label) for label in panel], list(panel.values())
            bars = axes.barh(places, values, color=[_colour(label) for label in panel])
            axes.bar_label(bars, [figure(value) for value in values], padding=2, fontsize=8)
            axes.set_xlim(0, max(values, default=0) * 1.6 or 1)
            axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
            axes.set_xticks([])
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        row[0].set_yticks(range(len(labels)), labels)
        row[0].invert_yaxis()
        chart.supxlabel(unit, fontsize=9)
        path.parent.mkdir(exist_ok=True)
        chart.savefig(path, metadata={"Date": None, "Creator": None})


def _colour(label: str) -> str:
    if label.startswith(LEADING):
        return "#0b5cad"
    if label.startswith(OURS):
        return "#7fb2e5"
    return "#333333" if label == FLOOR.name else "#aaaaaa"
