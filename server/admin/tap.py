"""The admin API's routes for taps.

A client makes up an id and polls with it. The first poll that reaches a process starts the tap
there. So any worker may take any poll, and a tap spreads to workers and nodes that start later.
"""

import json
from typing import Annotated

import msgspec
from aiohttp import web

from bucketwheel.clients.admin import Json
from bucketwheel.server.admin.tap_source import TapRequest, TapSource
from bucketwheel.server.devices.tap import Selector
from bucketwheel.server.errors import RequestError

TAP = r"/tap/{id:[\w-]{1,64}}"

Pattern = Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]


class TapChoice(msgspec.Struct, forbid_unknown_fields=True):
    devices: Pattern | None = None
    peer: Pattern | None = None


class TapRoutes:
    def __init__(self, source: TapSource) -> None:
        self._source = source

    def table(self) -> list[web.RouteDef]:
        return [web.post(TAP, self.poll), web.delete(TAP, self.end)]

    async def poll(self, request: web.Request) -> web.Response:
        body = await request.read()
        try:
            choice = msgspec.convert(json.loads(body), TapChoice)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise RequestError(
                f'Send JSON, such as {{}} or {{"devices": "meter-*"}}: {error}.', 400
            ) from None
        Selector(choice.devices, choice.peer)  # A mistake is refused here, and not by every node.
        asked = TapRequest(request.match_info["id"], choice.devices, choice.peer)
        pages, missing = await self._source.poll(asked)
        nodes: list[Json] = [
            {"node": node, "poll": page.poll, "events": page.events} for node, page in pages.items()
        ]
        return web.json_response({"nodes": nodes, "missing": missing})

    async def end(self, request: web.Request) -> web.Response:
        await self._source.end(request.match_info["id"])
        return web.json_response({})
