"""The admin API's route that tells a client what it may ask of this server."""

from aiohttp import web

from bucketwheel.paradigms import names
from bucketwheel.server.admin.access import current_access
from bucketwheel.server.runtime import Runtime


class CapabilityRoutes:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def table(self) -> list[web.RouteDef]:
        return [web.get("/capabilities", self.capabilities)]

    async def capabilities(self, _: web.Request) -> web.Response:
        return web.json_response(
            {
                "access": current_access(),
                "paradigms": list(names.paradigms.built_in),
                "strategies": list(names.strategies.built_in),
                "silent_after": self._runtime.settings.silent_after,
            }
        )
