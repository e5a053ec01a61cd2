"""The admin API's routes for refused logins, and for forgetting a device."""

from aiohttp import web

from bucketwheel.server.admin.backend import AdminBackend
from bucketwheel.server.admin.routes import _id_in, _json


class KnownRoutes:
    def __init__(self, backend: AdminBackend) -> None:
        self._backend = backend

    def table(self) -> list[web.RouteDef]:
        return [web.get("/refused", self.refused), web.post("/forget", self.forget)]

    async def refused(self, _: web.Request) -> web.Response:
        return await _json(self._backend.refused())

    async def forget(self, request: web.Request) -> web.Response:
        if node := request.query.get("node"):
            return await _json(self._backend.forget_node(node))
        return await _json(self._backend.forget(_id_in(request)))
