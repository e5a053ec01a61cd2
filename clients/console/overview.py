"""The Overview screen: what is wrong, and then the server's figures over the last minutes."""

from nicegui import ui

from bucketwheel.clients.admin import AdminClient, Json
from bucketwheel.clients.console import charts
from bucketwheel.clients.console.layout import screen, with_status
from bucketwheel.clients.console.monitor import Monitor
from bucketwheel.clients.console.polling import Poll
from bucketwheel.clients.console.problems import Problem, problems
from bucketwheel.clients.console.widgets import LOADING, Facts, Note, Table, box, card, shortened
from bucketwheel.clients.text import duration, rate, size

CHARTS = [
    ("Frames a second", {"frames": "Handled", "errors": "Errors"}, charts.RATE),
    ("Latency", charts.LATENCY, charts.TIME),
    ("Load", {"utilisation": "Threads in use", "cpu": "CPU, of one core"}, charts.SHARE),
    ("Lag", {"sink_lag": "Sinks", "forward_lag": "Forwarding"}, charts.TIME),
]
FIRST_STEP = "No device has connected yet. To see some, run: bucketwheel simulate --seconds 5m"


class Overview:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._problems: list[Problem] | None = None
        self._nodes: list[Json] = []
        with screen(monitor, "/"):
            self._health = box("health").props("role=region aria-label=Health")
            self._advice = Note()
            self._figures = Facts("tiles")
            with box("grid"):
                for title, lines, unit in CHARTS:
                    charts.history_card(monitor, title, lines, unit)
            with box("grid"):
                self._lay_out_tables()
            with_status(monitor, self._show)

    def _lay_out_tables(self) -> None:
        counts = {"Open", "Accepted", "Dropped", "Records", "Backlog", "Lag", "Set aside"}
        counts |= {"Failures", "Online", "Frames/s", "CPU"}
        with card("Listeners"):
            headings = ["App", "Address", "Open", "Accepted", "Dropped"]
            self._listeners = Table(headings, numbers=counts, wide_only={"Accepted", "Dropped"})
        with card("Sinks"):
            headings = ["Sink", "State", "Records", "Backlog", "Lag", "Failures"]
            self._sinks = Table(headings, numbers=counts, wide_only={"Records", "Failures"})
        with card("Forwarding"):
            headings = ["Target", "State", "Backlog", "Lag", "Set aside"]
            self._targets = Table(headings, numbers=counts, prose={"Target"})
        with card("Workers and nodes") as self._cluster:
            self._members = Table(["Name", "State", "Online", "Frames/s", "CPU"], numbers=counts)
            self._scope = Note()
            Poll(self._monitor, self._fetch_nodes, self._keep_nodes, seconds=3)
        self._cluster.set_visibility(False)

    def _fetch_nodes(self, admin: AdminClient) -> list[Json]:
        return list(admin.cluster()["nodes"]) if "node" in (self._monitor.status or ()) else []

    def _keep_nodes(self, nodes: list[Json]) -> None:
        self._nodes = nodes

    def _show(self, status: Json) -> None:
        latest = self._monitor.latest
        self._show_problems(list(problems(status, latest, self._nodes)))
        is_new = not (status["frames"] or status["devices"] or status["known_devices"])
        self._advice.say(FIRST_STEP if is_new else None)
        frames, store = latest.get("frames"), status["store"]
        self._figures.show(
            {
                "Frames a second": "-" if frames is None else rate(frames),
                "Devices online": f"{status['devices'] - status['offline_devices']:,}",
                "Wait p99": duration(latest.get("waiting_p99")),
                "Handler p99": duration(latest.get("handler_p99")),
                "Disk free": size(store["free_bytes"]) if store else "-",
                "Up for": duration(status["uptime_seconds"]),
            }
        )
        self._listeners.show(map(_listener_row, status["listeners"]))
        self._sinks.show(map(_sink_row, status["sinks"]), "Nothing has been put to a sink yet.")
        self._targets.show(
            map(_target_row, status["forward"]), "None. Start the server with --forward URL."
        )
        self._show_members(status)

    def _show_problems(self, found: list[Problem]) -> None:
        if found == self._problems:
            return
        # Elements are kept where they can be, so that a link does not lose the keyboard's focus.
        if [each[1:] for each in found] != [each[1:] for each in self._problems or ()] or not found:
            with self._health.clear():
                for each in found:
                    line = ui.link("", each.address) if each.address else ui.label()
                    line.classes("problem" if each.is_grave else "warning")
                if not found:
                    ui.label("Healthy: nothing is wrong.").classes("healthy")
        for element, problem in zip(self._health, found, strict=False):
            assert isinstance(element, ui.link | ui.label)
            element.set_text(shortened(problem.text))
        self._problems = found

    def _show_members(self, status: Json) -> None:
        self._cluster.set_visibility("node" in status)
        assert self._monitor.trends is not None
        rates, latest = dict(self._monitor.trends.workers), self._monitor.latest
        if latest and "node" in status:
            rates[status["node"]] = latest["frames"] or 0, latest["cpu"] or 0
        rows = []
        for node in self._nodes:
            its = rates.get(node["name"])
            online = "-" if node["online"] is None else f"{node['online']:,}"
            figures = (rate(its[0]), f"{its[1]:.0%}") if its else ("-", "-")
            name = node["name"] + (" (leader)" if node["leader"] else "")
            rows.append((name, node["state"], online, *figures))
        self._members.show(rows, LOADING)
        if len({node["server"] for node in self._nodes}) > 1:
            self._scope.say(
                f"The figures on this screen are those of {status['node']}. "
                "Devices, readings and jobs cover every node."
            )


def _listener_row(listener: Json) -> tuple[str, ...]:
    is_udp = listener["transport"] == "udp"
    return (
        listener["app"],
        "{address}/{transport}".format_map(listener),
        f"{listener['connections']:,}",
        f"{listener['datagrams' if is_udp else 'accepted']:,}",
        f"{listener['dropped_datagrams'] + listener['kernel_drops']:,}" if is_udp else "-",
    )


def _sink_row(sink: Json) -> tuple[str, ...]:
    counts = f"{sink['records']:,}", f"{sink['backlog']:,}"
    lag, failures = duration(sink["lag"] or None), f"{sink['failures']:,}"
    return sink["name"], "failing" if sink["error"] else "ok", *counts, lag, failures


def _target_row(target: Json) -> tuple[str, ...]:
    backlog, lag = f"{target['backlog']:,}", duration(target["lag"] or None)
    state = "failing" if target["error"] else "ok"
    return target["target"], state, backlog, lag, f"{target['set_aside']:,}"
