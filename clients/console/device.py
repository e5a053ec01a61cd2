"""A device's screen: its state, its readings as a table, a chart and a track, and its CSV."""

import base64
import json
import re
from urllib.parse import parse_qsl

from nicegui import ui
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse

from bucketwheel.clients.admin import AdminClient, AdminError, Json
from bucketwheel.clients.console import charts
from bucketwheel.clients.console.device_bytes import DeviceBytes
from bucketwheel.clients.console.device_command import DeviceCommand
from bucketwheel.clients.console.fields import Points, series_of, time_of
from bucketwheel.clients.console.layout import query, screen
from bucketwheel.clients.console.monitor import Monitor
from bucketwheel.clients.console.polling import Poll
from bucketwheel.clients.console.track import Track
from bucketwheel.clients.console.widgets import (
    FIELD,
    LOADING,
    Facts,
    Note,
    Table,
    ago,
    box,
    card,
    device_address,
    shortened,
)
from bucketwheel.clients.text import local_time, printable

CHARTED_READINGS = 500
LISTED_READINGS = 10
CSV_PATH = "/readings.csv"
NO_READINGS = "No readings are stored for it. An app stores them with app.readings.put()."
NO_NUMBERS = "Nothing to chart yet. Numbers in a reading's data, and key=value pairs, appear here."


class DeviceScreen:
    def __init__(self, monitor: Monitor, map_tiles: str | None) -> None:
        self._id = id = query().get("id", "")
        self._map_tiles = map_tiles
        self._track: Track | None = None
        self._series: dict[str, Points] = {}
        self._readings: list[Json] | None = None
        with screen(monitor, "/devices", id or "No device"):
            if not id:
                ui.link("Choose one from the list of devices.", "/devices")
                return
            with card():
                self._facts = Facts()
                Poll(monitor, lambda admin: admin.device(id), self._show_state)
            with box("grid"):
                with card("Chart"):
                    self._field = ui.select([], label="Field", on_change=self._draw).props(FIELD)
                    self._chart = charts.Chart(["Value"], charts.NUMBER, from_zero=False)
                    self._no_numbers = Note("empty", LOADING)
                with card("Track") as self._track_card:
                    pass
            for each in self._field, self._chart, self._track_card:
                each.set_visibility(False)
            with box("grid"):
                with card("Send a command"):
                    DeviceCommand(monitor, id)
                with card("Bytes"):
                    DeviceBytes(monitor, id)
            with card("Last readings"):
                Poll(monitor, self._fetch_readings, self._show_readings)
                self._table = Table(["Received", "Kind", "Reading"], prose={"Reading"})
                self._table.classes("stacked")
                self._csv = ui.link("Download all as CSV", device_address(id, CSV_PATH))
                self._csv.set_visibility(False)

    def _show_state(self, device: Json) -> None:
        def event(name: str) -> str:
            return f"{device[name]}, {ago(device[f'{name}_at'])}" if device.get(name) else "-"

        first_seen = device.get("first_seen")
        self._facts.show(
            {
                "State": "online" if device["online"] else "offline",
                "Last heard": ago(device.get("last_seen")),
                **{name.title(): device[name] or "-" for name in ("app", "group", "peer")},
                **({"Node": device["node"]} if "node" in device else {}),
                "Frames": f"{device['frames']:,}, {device['waiting']:,} waiting",
                "First seen": local_time(first_seen) if first_seen else "-",
                "Last close": event("last_close"),
                "Last error": event("last_error"),
            }
        )

    def _fetch_readings(self, admin: AdminClient) -> list[Json]:
        return admin.readings(self._id, last=CHARTED_READINGS)

    def _show_readings(self, readings: list[Json]) -> None:
        if readings == self._readings:
            return
        self._readings = readings
        self._table.show(map(_row, reversed(readings[-LISTED_READINGS:])), NO_READINGS)
        self._csv.set_visibility(bool(readings))
        self._series = {shortened(name): each for name, each in series_of(readings).items()}
        if (names := sorted(self._series)) != self._field.options:
            choices = self._field.value, "speed", *self._series
            self._field.set_options(names, value=next((x for x in choices if x in names), None))
        self._field.set_visibility(bool(names))
        self._chart.set_visibility(bool(names))
        self._no_numbers.say(None if names else NO_NUMBERS)
        self._draw()

        fixes = [x for x in readings if x["latitude"] is not None and x["longitude"] is not None]
        if positions := [(x["latitude"], x["longitude"]) for x in sorted(fixes, key=time_of)]:
            if self._track is None:
                self._track_card.set_visibility(True)
                with self._track_card:
                    self._track = Track(positions[-1], self._map_tiles)
            self._track.show(positions)

    def _draw(self) -> None:
        self._chart.show(self._series.get(self._field.value, ()))


def _row(reading: Json) -> tuple[str, str, str]:
    parts = []
    if reading["latitude"] is not None and reading["longitude"] is not None:
        parts.append(f"{reading['latitude']:.5f}, {reading['longitude']:.5f}")
    for name, value in (reading["data"] or {}).items():
        parts.append(f"{name}={json.dumps(value, ensure_ascii=False)}")
    if reading["payload"] is not None:
        parts.append(reading["payload"])
    elif not parts:
        parts.append(base64.b64decode(reading["payload_base64"]).hex(" "))
    return local_time(reading["received_at"]), reading["kind"] or "-", "  ".join(parts)


async def download_csv(monitor: Monitor, request: Request) -> Response:
    """It is passed on as it comes, so no size of file fills memory."""
    try:
        id = dict(parse_qsl(request.url.query, errors="surrogatepass"))["id"]
        pieces = await monitor.call(lambda admin: admin.readings_csv(id))
    except (KeyError, ValueError):
        return PlainTextResponse("Name one device: ?id=ID, in escaped UTF-8.", 400)
    except AdminError as error:
        return PlainTextResponse(printable(str(error)), 502)
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", id)[:100]
    headers = {"Content-Disposition": f'attachment; filename="readings-{name}.csv"'}
    return StreamingResponse(pieces, media_type="text/csv", headers=headers)
