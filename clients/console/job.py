"""One job's screen: follow it and its partitions, and steer it."""

from collections.abc import Callable
from functools import partial
from itertools import islice

from nicegui import ui

from bucketwheel.clients.admin import AdminClient, Json
from bucketwheel.clients.console.jobs import as_text, parameters_of, progress
from bucketwheel.clients.console.layout import Actions, screen
from bucketwheel.clients.console.monitor import Monitor
from bucketwheel.clients.console.polling import Poll
from bucketwheel.clients.console.widgets import (
    FIELD,
    Confirmation,
    Facts,
    Note,
    Table,
    box,
    button,
    card,
    device_address,
)
from bucketwheel.clients.text import counted, local_time

LISTED_PARTITIONS = 100
UNSUCCESSFUL = ("failed", "expired", "interrupted", "cancelled")
STEERING: dict[str, Callable[[AdminClient, int], Json]] = {
    "Stop": AdminClient.stop_job,
    "Resume": AdminClient.resume_job,
    "Restart": AdminClient.restart_job,
    "Cancel": AdminClient.cancel_job,
}


class JobScreen:
    def __init__(self, monitor: Monitor, id: int) -> None:
        self._id = id
        self._job: Json = {}
        self._of_devices: set[str] | None = None  # Templates whose partitions are devices.
        self._segments: dict[str, ui.element] = {}
        with screen(monitor, "/jobs", f"Job {id}"):
            with card():
                self._poll = Poll(monitor, lambda admin: admin.job(id), self._show, seconds=1)
                self._facts = Facts()
                self._bar = box("bar")
                with box("controls"):
                    self._buttons = {
                        name: button(name).on_click(partial(self._steer, name)) for name in STEERING
                    }
                for each in self._buttons.values():
                    each.set_visibility(False)
                self._actions = Actions(monitor, "command")
                self._actions.govern(*self._buttons.values())
            with card("Partitions") as self._partitions:
                with box("controls"):
                    states = ["all", "waiting", "running", "succeeded", *UNSUCCESSFUL]
                    self._state = ui.select(states, label="Show", value="all").props(FIELD)
                    self._more = Note()
                self._listing = Poll(monitor, self._fetch_partitions, self._show_partitions)
                self._state.on_value_change(self._listing.refresh)
                self._table = Table(["Key", "State", "Outcome"], prose={"Key", "Outcome"})
            self._partitions.set_visibility(False)  # There may be no such job.
            self._confirmation = Confirmation()

    def _show(self, job: Json) -> None:
        self._job, state = job, job["state"]
        self._partitions.set_visibility(True)
        outcome = job["error"] or job["result"]
        self._facts.show(
            {
                "Template": job["name"],
                "State": state,
                "Progress": progress(job),
                "Parameters": parameters_of(job),
                "Submitted": local_time(job["submitted_at"]),
                "Ended": local_time(job["ended_at"]) if job["ended_at"] else "-",
                "Outcome": "-" if outcome is None else as_text(outcome),
            }
        )
        for name in "succeeded", *UNSUCCESSFUL, "running", "waiting":
            if name not in self._segments:
                with self._bar:
                    self._segments[name] = ui.element().props(f"data-state={name}")
            self._segments[name].style(f"flex-grow: {job['counts'][name]:d}")
        self._buttons["Stop"].set_visibility(state == "running")
        self._buttons["Resume"].set_visibility(state == "stopped")
        self._buttons["Cancel"].set_visibility(state in ("running", "stopped"))
        self._buttons["Restart"].set_visibility(state != "cancelled" and self._unsuccessful > 0)

    @property
    def _unsuccessful(self) -> int:
        return sum(self._job["counts"][each] for each in UNSUCCESSFUL)

    def _fetch_partitions(self, admin: AdminClient) -> list[Json]:
        if self._of_devices is None:
            self._of_devices = {x["name"] for x in admin.job_templates() if x["per_device"]}
        state = None if self._state.value == "all" else self._state.value
        return list(islice(admin.partitions(self._id, state), LISTED_PARTITIONS + 1))

    def _show_partitions(self, partitions: list[Json]) -> None:
        self._table.show(map(self._row, partitions[:LISTED_PARTITIONS]), "None is in that state.")
        is_cut = len(partitions) > LISTED_PARTITIONS
        self._more.say(f"The first {LISTED_PARTITIONS} are shown." if is_cut else None)

    def _row(self, partition: Json) -> tuple[str | None, ...]:
        key, outcome = str(partition["key"]), partition["error"] or partition["result"]
        if "behind" in partition:
            outcome = f"behind job {partition['behind']}"
        is_device = self._job.get("name") in (self._of_devices or ())
        address = device_address(key) if is_device else None
        return key, partition["state"], "-" if outcome is None else as_text(outcome), address

    async def _steer(self, action: str) -> None:
        questions = {
            "Cancel": ("Cancel this job?", "What has not started never will.", "Cancel the job"),
            "Restart": (
                f"Run {counted(self._unsuccessful, 'partition')} again?",
                "Those that succeeded are left as they are.",
                "Run again",
            ),
        }
        if action in questions and not await self._confirmation.ask(*questions[action]):
            return
        if await self._actions.run(lambda admin: STEERING[action](admin, self._id), "Working…"):
            await self._poll.refresh()
            await self._listing.refresh()
