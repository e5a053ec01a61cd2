"""A comparison's charts, as SVG for a page. Importing this imports matplotlib."""

import io
from collections.abc import Callable, Sequence

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter

from bucketwheel.clients.text import duration
from bucketwheel.loadtest.compare.results import Contender, Trial
from bucketwheel.loadtest.load import BUSY_SHARE

# From Okabe and Ito's palette, which stays distinct to the colour-blind.
COLOURS = {
    "thread-pool": "#0072b2",
    "thread-per-connection": "#e69f00",
    "thread-per-request": "#cc79a7",
    "thread-per-object": "#009e73",
}


def bars(
    contenders: Sequence[Contender],
    of: Callable[[Trial], float | None],
    label: Callable[[float], str],
) -> str:
    """A bar for each median, and a dot for each round."""
    figure = Figure(figsize=(5.2, 0.3 + 0.42 * len(contenders)), layout="constrained")
    axes = figure.subplots()
    for row, contender in enumerate(contenders):
        figures, typical = contender.figures(of), contender.typical(of) or 0
        colour = "#bbbbbb" if contender.failure else COLOURS[contender.paradigm]
        axes.barh(row, typical, height=0.62, color=colour)
        axes.plot(figures, [row] * len(figures), "o", color="#222222", markersize=2.5)
        text = "failed" if contender.failure else label(typical)
        end = (max(figures, default=0), row)
        axes.annotate(text, end, xytext=(6, 0), textcoords="offset points", va="center")
    axes.set_yticks(
        range(len(contenders)), [each.name.replace(" ", "\n", 1) for each in contenders]
    )
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.set_xlim(left=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    return _svg(figure)


def curves(contenders: Sequence[Contender]) -> str:
    figure = Figure(figsize=(10.4, 4.2), layout="constrained")
    median, tail = figure.subplots(1, 2, sharey=True)
    _draw_curves(median, "p50", contenders)
    _draw_curves(tail, "p99", contenders)
    figure.legend(
        *tail.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    return _svg(figure)


def _draw_curves(axes: Axes, percentile: str, contenders: Sequence[Contender]) -> None:
    paradigms = set()
    for contender in contenders:
        trials = [trial for trial in contender.curve if trial.offered and trial.p50]
        offered = [trial.offered or 0 for trial in trials]
        times = [getattr(trial, percentile) for trial in trials]
        colour, line = COLOURS[contender.paradigm], "--" if contender.paradigm in paradigms else "-"
        paradigms.add(contender.paradigm)
        if trials:
            axes.plot(offered, times, f"o{line}", color=colour, label=contender.name, markersize=5)
        for trial, x, y in zip(trials, offered, times, strict=True):
            if trial.generator_cpu_share >= BUSY_SHARE:
                axes.plot(x, y, "o", color=colour, markerfacecolor="white", markersize=5)
    axes.set(xscale="log", yscale="log", title=percentile, xlabel="Requests offered each second")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: duration(seconds)))
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    _, tag, rest = text.getvalue().partition("<svg")
    return tag + rest
