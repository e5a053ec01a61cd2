"""Line charts over time. Their options hold only numbers and the console's own words."""

from collections.abc import Iterable, Mapping, Sequence

from nicegui import ui

from bucketwheel.clients.console.fields import has_lone_point
from bucketwheel.clients.console.monitor import Monitor
from bucketwheel.clients.console.widgets import card

# These read on a light page and on a dark one.
COLOURS = ["#2f81d6", "#e0752d", "#2fa37c", "#b565c9"]
INK, RULE = "#7d8793", "rgba(125, 135, 147, 0.22)"

NUMBER = "v => v == null ? '-' : v.toLocaleString('en', {maximumSignificantDigits: 7})"
RATE = "v => v == null ? '-' : v.toLocaleString('en', {maximumFractionDigits: v < 10 ? 2 : 0})"
SHARE = "v => v == null ? '-' : +(v * 100).toFixed(1) + '%'"
TIME = """v => v == null ? '-' : v == 0 ? '0' : v < 1e-3 ? +(v * 1e6).toPrecision(3) + ' us'
    : v < 1 ? +(v * 1e3).toPrecision(3) + ' ms' : +v.toPrecision(3) + ' s'"""
LATENCY = {
    "waiting_p50": "Wait p50",
    "waiting_p99": "Wait p99",
    "handler_p50": "Handler p50",
    "handler_p99": "Handler p99",
}


class Chart(ui.echart):
    def __init__(self, names: Sequence[str], unit: str, *, from_zero: bool = True) -> None:
        """`unit` is JavaScript that formats a value."""
        labels = {"color": INK, "hideOverlap": True}
        line = {"type": "line", "symbolSize": 3}
        self._marks_all = not from_zero
        super().__init__(
            {
                "animation": False,
                "color": COLOURS,
                "title": {"show": False, "text": "Nothing to show yet"}
                | {"left": "center", "top": "middle"}
                | {"textStyle": {"color": INK, "fontSize": 13, "fontWeight": "normal"}},
                "grid": {"left": 58, "right": 14, "top": 32, "bottom": 24},
                "legend": {"show": len(names) > 1, "top": 0, "left": 0, "icon": "roundRect"}
                | {"itemWidth": 10, "itemHeight": 4, "itemGap": 8}
                | {"textStyle": {"color": INK, "fontSize": 11}},
                "tooltip": {"trigger": "axis", "confine": True, ":valueFormatter": unit},
                "xAxis": {"type": "time", "splitNumber": 3, "axisLabel": labels}
                | {"axisLine": {"lineStyle": {"color": RULE}}},
                "yAxis": {"type": "value", "scale": not from_zero, "splitNumber": 3}
                | {"axisLabel": labels | {":formatter": unit}}
                | {"splitLine": {"lineStyle": {"color": RULE}}},
                "series": [line | {"name": name, "data": ()} for name in names],
            }
        )
        self.classes("chart")

    def show(self, *lines: Iterable[tuple[float, float | None]]) -> None:
        """Each line's points are Unix seconds and a value."""
        for series, points in zip(self.options["series"], lines, strict=True):
            # Tuples, since NiceGUI would wrap each list to watch it for changes.
            series["data"] = tuple((round(when * 1000), value) for when, value in points)
            series["showSymbol"] = self._marks_all or has_lone_point(series["data"])
        values = (value for series in self.options["series"] for _, value in series["data"])
        self.options["title"]["show"] = all(value is None for value in values)


def history_card(
    monitor: Monitor, title: str, lines: Mapping[str, str], unit: str, seconds: float = 2.0
) -> None:
    """A chart that follows the monitor's history. `lines` has a label for each figure's name."""
    with card(title):
        chart = Chart(list(lines.values()), unit)

    def draw() -> None:
        chart.show(*([(at, point.get(name)) for at, point in monitor.history] for name in lines))

    draw()
    ui.timer(seconds, draw, immediate=False)
