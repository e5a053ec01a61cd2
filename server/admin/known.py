"""The admin API's routes for refused logins, and for forgetting a device."""

from aiohttp import web

from bucketwheel.server.admin.backend import AdminBackend
from bucketwheel.server.admin.exchange import id_in, json_answer


class KnownRoutes:
    def __init__(self, backend: AdminBackend) -> None:
        self._backend = backend

    def table(self) -> list[web.RouteDef]:
        return [web.get("/refused", self.refused), web.post("/forget", self.forget)]

    async def refused(self, _: web.Request) -> web.Response:
        return await json_answer(self._backend.refused())

    async def forget(self, request: web.Request) -> web.Response:
        if node := request.query.get("node"):
            return await json_answer(self._backend.forget_node(node))
        return await json_answer(self._backend.forget(id_in(request)))
