"""The Scheduler screen: the bucket table, the threads' lanes, and the settings that shape them."""

import time
from collections import Counter

from anyio import to_thread
from nicegui import ui

from bucketwheel.clients.admin import AdminError, Changes, Json, Refused
from bucketwheel.clients.console import charts
from bucketwheel.clients.console.layout import Actions, screen, with_status
from bucketwheel.clients.console.monitor import Monitor
from bucketwheel.clients.console.polling import repeat
from bucketwheel.clients.console.ring import draw_ring
from bucketwheel.clients.console.tracing import Tracing
from bucketwheel.clients.console.widgets import FIELD, LOADING, Facts, Note, box, button, card
from bucketwheel.clients.lanes import NARROWEST_PICTURE, draw_lanes
from bucketwheel.clients.text import threads
from bucketwheel.clients.traces import is_async, summary

MOST_LANES = 16
WIDEST_PICTURE = 2000
LOOK_SECONDS = 0.5


class Scheduler:
    def __init__(self, monitor: Monitor, tracing: Tracing) -> None:
        self._monitor = monitor
        self._tracing = tracing
        self._trace: Json | None = None
        self._width = 960
        self._in_force: Json = {}
        self._changed_at = 0.0
        with screen(monitor, "/scheduler"):
            with card():
                self._lay_out_settings()
            with box("grid"):
                with card("Bucket table"):
                    self._worker = ui.select([], label="Worker").props(FIELD)
                    self._worker.set_visibility(False)
                    with box("ring-and-facts"):
                        self._ring = ui.html(sanitize=False).classes("ring")
                        self._indexes = Facts("facts indexes")
                    Note(
                        text="Blue buckets had turns in the trace below. Orange ones hold ids now."
                    )
                charts.history_card(monitor, "Latency", charts.LATENCY, charts.TIME, seconds=1)
            with card("Threads"):
                with box("controls"):
                    self._is_live = ui.switch("Live", value=True)
                    self._caption = Note(text=LOADING)
                self._problem = Note("problem")
                with box("lanes"):
                    self._lanes = ui.html(sanitize=False)  # draw_lanes() escapes a device's text.
                    ui.element("q-resize-observer").on("resize", lambda e: self._fit(e.args))
            with_status(monitor, self._show)
            repeat(LOOK_SECONDS, self._follow_traces)

    def _lay_out_settings(self) -> None:
        with box("controls"):
            self._paradigm = ui.select([], label="Paradigm").props(FIELD)
            self._strategy = ui.select([], label="Strategy").props(FIELD)
            self._threads = ui.input("Threads").classes("short")
            self._threads.props(f"{FIELD} inputmode=numeric stack-label")
            self._threads.on("keydown.enter", self._apply)
            apply = button("Apply", is_main=True).on_click(self._apply)
        self._actions = Actions(self._monitor, "admin")
        self._actions.govern(self._paradigm, self._strategy, self._threads, apply)

    def _show(self, status: Json) -> None:
        if self._monitor.asked_at >= self._changed_at:  # An older one has the old settings.
            self._show_settings(status)
        workers = {each["node"]: each for each in status.get("workers", ())}
        if list(workers) != self._worker.options:
            kept = (
                self._worker.value if self._worker.value in workers else min(workers, default=None)
            )
            self._worker.set_options(list(workers), value=kept)
            self._worker.set_visibility(bool(workers))
        table = workers.get(self._worker.value, status)
        prefix = f"{table['node']}/" if workers else ""
        turns = Counter(
            turn["bucket"]
            for turn in (self._trace["turns"] if self._trace else ())
            if turn["thread"].startswith(prefix) and not is_async(turn)
        )
        buckets, fetch, insertion = (
            table[x] for x in ("buckets", "fetch_index", "insertion_index")
        )
        self._ring.set_content(draw_ring(buckets, fetch, insertion, turns))
        self._indexes.show(
            {
                "Insertion index": f"{insertion:,}",
                "Fetch index": f"{fetch:,}",
                "Buckets": f"{buckets:,}",
                "Threads": threads(table),
            }
        )

    def _show_settings(self, status: Json) -> None:
        """A field is set only when its setting changes, so that it keeps what is being typed."""
        in_force = {name: status[name] for name in ("paradigm", "strategy")}
        # A pool that sizes itself moves its limit, which is then no setting.
        most = status["most_threads"]
        in_force["threads"] = "" if status["threads"] < most else str(most)
        self._threads.props["placeholder"] = "Default" if in_force["threads"] else f"Up to {most:,}"
        changed = {name for name in in_force if in_force[name] != self._in_force.get(name)}
        self._in_force = in_force
        lists = (
            ("paradigm", "paradigms", self._paradigm),
            ("strategy", "strategies", self._strategy),
        )
        for name, plural, select in lists:
            if name in changed:
                choices = dict.fromkeys([*self._monitor.capabilities[plural], in_force[name]])
                select.set_options(list(choices), value=in_force[name])
        if "threads" in changed:
            self._threads.set_value(in_force["threads"])

    async def _apply(self) -> None:
        """Only what was edited is sent, so a limit that is the paradigm's default stays so."""
        changes = Changes()
        if self._paradigm.value != self._in_force["paradigm"]:
            changes["paradigm"] = self._paradigm.value
        if self._strategy.value != self._in_force["strategy"]:
            changes["strategy"] = self._strategy.value
        if (typed := (self._threads.value or "").strip()) != self._in_force["threads"]:
            changes["threads"] = typed or None
        if not changes:
            self._actions.refuse("These settings are in force already.")
        elif status := await self._actions.run(lambda admin: admin.change(**changes), "Switching…"):
            self._in_force, self._changed_at = {}, time.monotonic()
            self._show_settings(status)
            text = "Now {paradigm} with {strategy}, on up to {most_threads:,} threads."
            self._actions.outcome.say(text.format_map(status))

    async def _fit(self, size: Json) -> None:
        self._width = min(max(int(size["width"]), NARROWEST_PICTURE), WIDEST_PICTURE)
        await self._draw_lanes()

    async def _follow_traces(self) -> None:
        if not self._is_live.value or self._monitor.error:
            return
        try:
            trace = await self._tracing.latest()
        except AdminError as error:
            self._problem.say(str(error) if isinstance(error, Refused) else None)
            return
        self._problem.say(None)
        if trace is not self._trace and self._is_live.value:
            self._trace = trace
            await self._draw_lanes()

    async def _draw_lanes(self) -> None:
        if (trace := self._trace) is None:
            return

        def draw() -> tuple[str, dict[str, str]]:
            return draw_lanes(trace, width=self._width, most_lanes=MOST_LANES), dict(summary(trace))

        picture, lines = await to_thread.run_sync(draw)
        self._lanes.set_content(picture)
        turns = f" Turns: {lines['Turns']}." if trace["turns"] else ""
        self._caption.say(f"{lines['Trace']}.{turns}")
