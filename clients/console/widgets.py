"""The parts that screens are built from. Each makes the text that it is given printable."""

import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from nicegui import ui

from bucketwheel.clients.text import duration, printable

LONGEST_CELL = 400  # Characters.
FIELD = "dense outlined"
LOADING = "Waiting for the server…"
LINK_CELL = """
<q-td :props="props">
  <a v-if="props.row.href" :href="props.row.href">{{ props.value }}</a>
  <span v-else>{{ props.value }}</span>
</q-td>"""
STATE_CELL = """
<q-td :props="props">
  <span class="state" :data-state="props.value">{{ props.value }}</span>
</q-td>"""


def device_address(id: str, path: str = "/device") -> str:
    """The id is in the query, where no "/" or ".." in it means anything."""
    return f"{path}?id={quote(id, safe='', errors='surrogatepass')}"


def shortened(text: str, most: int = LONGEST_CELL) -> str:
    return printable(text if len(text) <= most else f"{text[:most]}…")


def ago(when: float | None) -> str:
    if when is None:
        return "-"
    seconds = max(time.time() - when, 0)
    return f"{seconds:.0f} s ago" if seconds < 59.5 else f"{duration(seconds)} ago"


def box(classes: str) -> ui.element:
    return ui.element().classes(classes)


def heading(text: str, level: int = 2) -> ui.label:
    return ui.label(printable(text)).classes(f"h{level}").props(f"role=heading aria-level={level}")


def button(text: str, *, is_main: bool = False) -> ui.button:
    return ui.button(text).props(f"no-caps {'unelevated' if is_main else 'outline'}")


@contextmanager
def card(title: str | None = None, classes: str = "") -> Iterator[ui.element]:
    with ui.element("section").classes(f"card {classes}") as section:
        if title is not None:
            heading(title)
            section.props["aria-label"] = title
        yield section


class Note(ui.label):
    """A line that is there only while it has something to say."""

    def __init__(self, classes: str = "muted", text: str | None = None) -> None:
        super().__init__()
        self.classes(classes).props("role=alert" if "problem" in classes else "role=status")
        self.say(text)

    def say(self, text: str | None) -> None:
        self.set_text(printable(text or ""))
        self.set_visibility(bool(text))


class Facts:
    """Named values, each in a place of its own that is made when it is first shown."""

    def __init__(self, classes: str = "facts") -> None:
        self._box = box(classes)
        self._values: dict[str, ui.label] = {}

    def show(self, facts: Mapping[str, str]) -> None:
        for name, text in facts.items():
            if name not in self._values:
                with self._box, ui.element().props("role=group") as group:
                    group.props["aria-label"] = name
                    ui.label(name).classes("name")
                    self._values[name] = ui.label().classes("value")
            self._values[name].set_text(shortened(text))


class Table(ui.table):
    """Rows of text. A row may go on with the address that its first cell links to, and a key."""

    def __init__(
        self,
        headings: Sequence[str],
        *,
        numbers: Container[str] = (),
        prose: Container[str] = (),
        wide_only: Container[str] = (),
    ) -> None:
        """Cells of `prose` wrap. Those that are `wide_only` are left out on a phone."""
        columns = []
        for index, name in enumerate(headings):
            kinds = ("prose", prose), ("wide-only", wide_only)
            classes = " ".join(kind for kind, names in kinds if name in names)
            columns.append(
                {"name": f"c{index}", "field": f"c{index}", "label": name}
                | {"align": "right" if name in numbers else "left"}
                | {"classes": classes, "headerClasses": classes}
            )
        super().__init__(rows=[], columns=columns, row_key="key")
        self.props("flat dense hide-bottom")
        self.add_slot("body-cell-c0", LINK_CELL)
        if "State" in headings:
            self.add_slot(f"body-cell-c{headings.index('State')}", STATE_CELL)
        self._width = len(headings)
        self._empty = Note("empty", LOADING)
        self.set_visibility(False)

    def show(self, rows: Iterable[Sequence[Any]], if_empty: str = "") -> None:
        shown = [
            {"key": number}
            | {f"c{index}": shortened(cell) for index, cell in enumerate(row[: self._width])}
            | dict(zip(("href", "key"), row[self._width :], strict=False))
            for number, row in enumerate(rows)
        ]
        if shown != self.rows:
            self.rows = shown
        self.set_visibility(bool(shown))
        self._empty.say(None if shown else if_empty)


class Confirmation(ui.dialog):
    def __init__(self) -> None:
        super().__init__()
        with self, ui.card().classes("confirmation"):
            self._question = heading("")
            self._detail = Note()
            with box("controls"):
                button("Go back").props("autofocus").on_click(lambda: self.submit(False))
                self._yes = button("", is_main=True).on_click(lambda: self.submit(True))

    async def ask(self, question: str, detail: str, yes: str) -> bool:
        """False if it is open already, lest one yes answer both clicks of a double click."""
        if self.value:
            return False
        self._question.set_text(printable(question))
        self._detail.say(detail)
        self._yes.set_text(yes)
        return bool(await self)
