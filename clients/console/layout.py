"""What every screen has: the links to the others, the server's state, and controls that act."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import TypeVar
from urllib.parse import parse_qsl, urlencode

from nicegui import ui
from nicegui.elements.mixins.disableable_element import DisableableElement

from bucketwheel.clients.admin import AdminClient, AdminError, Json
from bucketwheel.clients.console.monitor import Monitor
from bucketwheel.clients.console.widgets import Note, box, heading, shortened
from bucketwheel.clients.text import printable

T = TypeVar("T")

SCREENS = {
    "/": "Overview",
    "/scheduler": "Scheduler",
    "/devices": "Devices",
    "/jobs": "Jobs",
    "/failed": "Failed frames",
}
STYLE = files(__package__).joinpath("console.css").read_text(encoding="utf-8")
# By now the token is in a cookie. It must not stay where it could be copied or bookmarked.
HIDE_TOKEN = """<script>{
  const address = new URL(location);
  if (address.searchParams.has("token")) {
    address.searchParams.delete("token");
    history.replaceState(null, "", address);
  }
}</script>"""
REDRAW_SECONDS = 0.5


@contextmanager
def screen(monitor: Monitor, section: str, title: str | None = None) -> Iterator[None]:
    title = title or SCREENS[section]
    ui.page_title(f"{shortened(title, 80)} - Bucketwheel")
    ui.add_head_html(f"{HIDE_TOKEN}<style>{STYLE}</style>")
    ui.colors(primary="#1f6fc5")
    with ui.element("header").classes("top"):
        ui.label("Bucketwheel").classes("brand")
        with ui.element("nav"):
            for path, name in SCREENS.items():
                ui.link(name, path).props("aria-current=page" if path == section else "")
        state = ui.label().classes("state server")
    with box("page"):
        banner = Note("problem banner")
        heading(title, 1)
        with box("content") as content:
            yield

    def draw() -> None:
        status, error = monitor.status, monitor.error
        state.props["data-state"] = "unreachable" if error or not status else status["state"]
        if error or not status:
            state.set_text("no server")
        else:
            where = status.get("node") or status["address"]
            state.set_text(printable(f"{status['state']} on {where}"))
        stale = " What is shown is from before." if status else ""
        banner.say(error and f"{error} The console keeps trying.{stale}")
        content.classes(**{"add" if error else "remove": "stale"})

    draw()
    ui.timer(REDRAW_SECONDS, draw)


def with_status(monitor: Monitor, show: Callable[[Json], None]) -> None:
    """Call it with each new status, and at once if there is one."""
    shown = None

    def draw() -> None:
        nonlocal shown
        if (status := monitor.status) is not None and status is not shown:
            show(shown := status)

    draw()
    ui.timer(REDRAW_SECONDS, draw)


def query() -> dict[str, str]:
    """That of the page's address. Unlike Starlette's, it keeps an id's lone surrogate."""
    try:
        return dict(parse_qsl(ui.context.client.request.url.query, errors="surrogatepass"))
    except ValueError:
        return {}


def set_query(path: str, values: dict[str, object]) -> None:
    """So that a reload or a bookmark shows the same. Empty values are left out."""
    text = urlencode({name: x for name, x in values.items() if x}, errors="surrogatepass")
    ui.navigate.history.replace(f"{path}?{text}" if text else path)


class Actions:
    """Controls that need one level of token. It is also the place where their outcome is shown."""

    def __init__(self, monitor: Monitor, needed: str) -> None:
        self._monitor = monitor
        self._needed = needed
        self._controls: list[DisableableElement] = []
        self._under_way = 0
        self._denial, self._problem, self.outcome = Note(), Note("problem"), Note("outcome")
        ui.timer(REDRAW_SECONDS, self._draw)

    def govern(self, *controls: DisableableElement) -> None:
        """Disable them while the token does not allow them, or an action is under way."""
        self._controls += controls
        self._draw()

    def refuse(self, why: str) -> None:
        self.outcome.say(None)
        self._problem.say(why)

    async def run(self, action: Callable[[AdminClient], T], doing: str) -> T | None:
        """None if it failed, which is then shown."""
        self._problem.say(None)
        self.outcome.say(doing)
        self._under_way += 1
        self._draw()
        try:
            return await self._monitor.call(action)
        except AdminError as error:
            self._problem.say(str(error))
            return None
        finally:
            self._under_way -= 1
            self.outcome.say(None)
            self._draw()

    def _draw(self) -> None:
        is_allowed, access = self._monitor.allows(self._needed), self._monitor.capabilities
        self._denial.say(
            f"This needs {self._needed}.token, and the console has {access['access']}.token."
            if access and not is_allowed
            else None
        )
        for control in self._controls:
            control.set_enabled(is_allowed and not self._under_way and not self._monitor.error)
