"""A device's positions on a map. The map holds only numbers."""

from nicegui import ui

from bucketwheel.clients.console.charts import COLOURS
from bucketwheel.clients.console.guard import tiles_source
from bucketwheel.clients.console.widgets import Note

Position = tuple[float, float]


class Track:
    def __init__(self, first: Position, map_tiles: str | None) -> None:
        self._positions: list[Position] = []
        options = {"attributionControl": False, "scrollWheelZoom": False, "maxZoom": 18}
        self._map = ui.leaflet(first, options=options | {"zoomSnap": 0.25}).classes("track")
        self._map.clear_layers()  # NiceGUI starts with OpenStreetMap's tiles.
        if map_tiles:
            self._map.tile_layer(url_template=map_tiles)
        self._line = self._map.generic_layer(name="polyline", args=[[], {"color": COLOURS[0]}])
        marker = {"radius": 6, "color": COLOURS[1], "fillOpacity": 1}
        self._marker = self._map.generic_layer(name="circleMarker", args=[first, marker])
        self._map.on("init", self._draw)
        self._follows = ui.switch("Follow", value=True, on_change=self._draw)
        self._caption = Note()
        self._credit = f" Tiles: {tiles_source(map_tiles)}" if map_tiles else ""

    def show(self, positions: list[Position]) -> None:
        if positions != self._positions:
            self._positions = positions
            latitude, longitude = positions[-1]
            self._caption.say(f"Last at {latitude:.5f}, {longitude:.5f}.{self._credit}")
            self._draw()

    def _draw(self) -> None:
        if self._positions:
            self._line.run_method("setLatLngs", self._positions)
            self._marker.run_method("setLatLng", self._positions[-1])
            if self._follows.value:
                options = {"padding": [24, 24], "animate": False}
                self._map.run_map_method("fitBounds", self._positions, options)
