"""The routes of --health-port. They need no token, so they change nothing and show no secret."""

import re

from aiohttp import web

from bucketwheel.server.admin import metrics
from bucketwheel.server.admin.backend import AdminBackend
from bucketwheel.server.logs import log

TARGET_LABEL = re.compile(rb'(?<=[{,])target="(?:[^"\\]|\\.)*"')


class HealthRoutes:
    def __init__(self, backend: AdminBackend) -> None:
        self._backend = backend

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/livez", self.live),
            web.get("/readyz", self.ready),
            web.get("/metrics", self.metrics),
        ]

    async def live(self, _: web.Request) -> web.Response:
        """It shows that the loop runs. A restart would not mend a database, or empty a disk."""
        return web.Response(text="ok\n")

    async def ready(self, _: web.Request) -> web.Response:
        return await readiness(self._backend)

    async def metrics(self, _: web.Request) -> web.Response:
        try:
            body = _with_numbered_targets(await self._backend.metrics())
        except Exception:  # The admin API would quote the error.
            log.exception("the health port could not gather the metrics")
            return web.Response(text="The server's log has the cause.\n", status=500)
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})


async def readiness(backend: AdminBackend) -> web.Response:
    causes = await backend.why_not_ready()
    return web.Response(text="\n".join(causes or ["ok"]) + "\n", status=503 if causes else 200)


def _with_numbered_targets(text: bytes) -> bytes:
    """A target's name has no password, but the path of a webhook's URL can be its secret."""
    numbers = {label: n for n, label in enumerate(sorted(set(TARGET_LABEL.findall(text))), 1)}
    return TARGET_LABEL.sub(lambda label: b'target="%d"' % numbers[label[0]], text)
