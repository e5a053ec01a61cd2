"""A form made from a template's parameters. It submits only after a dry run is confirmed."""

import json

from nicegui import ui

from bucketwheel.clients.admin import Json
from bucketwheel.clients.console.layout import Actions
from bucketwheel.clients.console.monitor import Monitor
from bucketwheel.clients.console.widgets import FIELD, LOADING, Confirmation, Note, box, button
from bucketwheel.clients.text import counted, printable

TYPES = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "array": "a JSON array",
    "object": "a JSON object",
}
OPTIONS = {
    "concurrency": ("At once", "No limit"),
    "rate": ("Starts a second", "No limit"),
    "retries": ("Retries", "0"),
    "abort_after": ("Abort after", "Failures, as in 3 or 5%"),
    "expires": ("Expires", "10min"),
}
NO_TEMPLATES = "The app has no job templates. Add one with @app.job."


def _field(label: str, hint: str) -> ui.input:
    field = ui.input(printable(label)).props(FIELD)
    field.props["hint"] = printable(hint)
    return field


class JobForm:
    def __init__(self, monitor: Monitor) -> None:
        self._templates: dict[str, Json] | None = None
        self._fields: dict[str, ui.input | ui.select] = {}
        self._nothing = Note("empty", LOADING)
        with box("list") as self._form:
            with box("controls"):
                self._name = ui.select([], label="Template", on_change=self._lay_out).props(FIELD)
                self._description = Note()
            self._parameters = box("fields")
            with box("fields") as self._choice:
                self._devices = _field("Devices", "An id or a glob. * is all")
                self._group = _field("Group", "Only those in this group")
            with ui.expansion("Limits and retries").props("dense"), box("fields"):
                self._options = {name: _field(*words) for name, words in OPTIONS.items()}
            with box("controls"):
                review = button("Review and submit", is_main=True).on_click(self._submit)
            self._actions = Actions(monitor, "command")
            self._actions.govern(review)
        self._form.set_visibility(False)
        self._confirmation = Confirmation()

    def show(self, templates: list[Json]) -> None:
        if (by_name := {each["name"]: each for each in templates}) == self._templates:
            return
        self._templates = by_name
        self._nothing.say(None if templates else NO_TEMPLATES)
        self._form.set_visibility(bool(templates))
        kept = self._name.value if self._name.value in by_name else next(iter(by_name), None)
        self._name.set_options(list(by_name), value=kept)
        self._lay_out()

    @property
    def _template(self) -> Json | None:
        return (self._templates or {}).get(self._name.value)

    def _lay_out(self) -> None:
        if (template := self._template) is None:
            return
        summary = (template["description"] or "").partition("\n\n")[0]
        self._description.say(" ".join(summary.split()))
        self._choice.set_visibility(template["per_device"])
        self._parameters.set_visibility(bool(template["parameters"]))
        with self._parameters.clear():
            self._fields = {each["name"]: _control(each) for each in template["parameters"]}

    async def _submit(self) -> None:
        if (template := self._template) is None or self._confirmation.value:
            return
        try:
            parameters = self._typed_parameters(template)
        except ValueError as error:
            self._actions.refuse(str(error))
            return
        fields = dict(self._options)
        if template["per_device"]:
            fields |= {"devices": self._devices, "group": self._group}
        options: Json = {name: x for name, f in fields.items() if (x := (f.value or "").strip())}
        if template["per_device"] and not options.keys() & {"devices", "group"}:
            self._actions.refuse("Choose devices: give an id, a glob such as meter-*, or a group.")
            return
        name = template["name"]
        confirmed = None
        # It counts again after a yes, since devices may have joined while the question was open.
        while True:
            plan = await self._actions.run(
                lambda admin: admin.submit_job(name, parameters, dry_run=True, **options),
                "Counting…",
            )
            if plan is None:
                return
            if plan["total"] == confirmed:
                break
            if not await self._confirm(template, plan, has_changed=confirmed is not None):
                return
            confirmed = plan["total"]
        if job := await self._actions.run(
            lambda admin: admin.submit_job(name, parameters, **options), "Submitting…"
        ):
            ui.navigate.to(f"/jobs/{job['id']:d}")

    async def _confirm(self, template: Json, plan: Json, *, has_changed: bool) -> bool:
        reach = counted(plan["total"], "device" if template["per_device"] else "partition")
        news = "The count has changed. " if has_changed else ""
        question = f"{news}Run {template['name']} on {reach}?"
        first = ", ".join(map(str, plan["first_keys"]))
        more = plan["total"] - len(plan["first_keys"])
        detail = f"{first} and {more:,} more" if more else first
        return await self._confirmation.ask(question, detail, "Submit")

    def _typed_parameters(self, template: Json) -> Json:
        """An empty field is left out. The server converts text, and says if it cannot."""
        values = {}
        for parameter in template["parameters"]:
            name, kind = parameter["name"], parameter["type"]
            if (value := self._fields[name].value) in (None, ""):
                continue
            try:
                if kind in ("array", "object"):
                    value = json.loads(value)
            except (ValueError, RecursionError):
                raise ValueError(f"{name} must be {TYPES[kind]}.") from None
            values[name] = value.strip() if kind != "string" and isinstance(value, str) else value
        return values


def _control(parameter: Json) -> ui.input | ui.select:
    name, kind, default = parameter["name"], parameter["type"], parameter["default"]
    need = "Required" if parameter["required"] else f"Default {default}" if default else "Optional"
    choices = parameter["choices"] or ([True, False] if kind == "boolean" else None)
    if choices is None:
        return _field(name, f"{need}; {TYPES[kind]}")
    labels = {x: str(x).lower() if isinstance(x, bool) else printable(str(x)) for x in choices}
    select = ui.select(labels, label=name, clearable=not parameter["required"]).props(FIELD)
    select.props["hint"] = printable(need)
    return select
