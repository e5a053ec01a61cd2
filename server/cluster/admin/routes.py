"""The routes that answer otherwise on a node, and those that do so again on a supervisor's worker.

An answer that lacks a node's part is never passed off as whole. Devices then come inside an error,
as `partial`. Figures come as usual, for a monitor to go on with, and name who is `missing`.
"""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from aiohttp import web

from bucketwheel.clients.admin import Json
from bucketwheel.server.admin import devices, metrics, sending
from bucketwheel.server.admin.http import dispensable
from bucketwheel.server.admin.routes import Change, Routes, id_in, watch_in, write_array
from bucketwheel.server.admin.status import HEALTHY
from bucketwheel.server.cluster.admin import finding
from bucketwheel.server.cluster.admin.agent import Agent
from bucketwheel.server.cluster.admin.handlers import (
    BUSIEST,
    COMMAND,
    FIGURES,
    METRICS,
    PULSE,
    Figures,
)
from bucketwheel.server.cluster.rpc import broadcast
from bucketwheel.server.cluster.rpc.broadcast import Failures
from bucketwheel.server.cluster.rpc.calls import Call
from bucketwheel.server.cluster.rpc.peers import CALL_SECONDS
from bucketwheel.server.cluster.status import roster
from bucketwheel.server.engine import Engine
from bucketwheel.server.errors import RequestError
from bucketwheel.server.server import Server
from bucketwheel.server.settings import Settings
from bucketwheel.server.supervisor import totals

PULSE_SECONDS = 1.0  # A health check does not wait long.

Request = TypeVar("Request")
Answer = TypeVar("Answer")


class NodeRoutes(Routes):
    def __init__(self, server: Server, engine: Engine, agent: Agent, change: Change) -> None:
        super().__init__(server, engine, change)
        self._on_node = agent.on_node
        self._peers = agent.peers
        self._open_command = agent.answers.open_command

    async def cluster(self, _: web.Request) -> web.Response:
        return web.json_response(await self._on_node(self._roster))

    async def devices(self, request: web.Request) -> web.StreamResponse:
        rows, failures = await self._on_node(lambda: finding.list_all(self._peers))
        slices = devices.in_slices(rows, devices.DESCRIBED)
        return await write_array(request, slices, _shortfall(failures) if failures else None)

    async def device(self, request: web.Request) -> web.Response:
        id = id_in(request)
        return _whole_or_partial(*await self._on_node(lambda: finding.find(self._peers, id)))

    async def disconnect(self, request: web.Request) -> web.Response:
        id = id_in(request)
        return web.json_response(await self._on_node(lambda: finding.disconnect(self._peers, id)))

    async def send(self, request: web.Request) -> web.Response:
        id, body = id_in(request), await request.read()
        *_, wait = sending.parse(self._server.app.framing, body)

        async def pass_on() -> Json:
            with self._open_command():
                return await finding.send(self._peers, id, COMMAND, (id, body), wait or 0)

        return web.json_response(await self._on_node(pass_on))

    async def _roster(self) -> Json:
        node = self._peers.node
        answers, failures = await broadcast.ask_all(
            self._peers, broadcast.everyone(self._peers), PULSE, None
        )
        members = [*answers, *failures]
        cluster = await roster(members, node.leader, list(node.devices.rows.values()))
        rows = {row["name"]: row for row in cluster["nodes"]}
        for member, pulse in answers.items():
            row = rows[member.name]
            row |= {"state": pulse.state, "online": pulse.online, "connections": pulse.connections}
            row["devices"] += pulse.unclaimed
        for member, error in failures.items():
            rows[member.name] |= {"state": "unreachable", "error": str(error)}
        return cluster | {"node": node.name}


class WorkerRoutes(NodeRoutes):
    def __init__(
        self,
        server: Server,
        engine: Engine,
        agent: Agent,
        check: Callable[[Mapping[str, Any]], tuple[Settings, object]],
        stopping: asyncio.Event,
    ) -> None:
        """`check` raises SettingError for changes that no worker could make."""

        async def change_all(changes: Mapping[str, Any]) -> None:
            settings, _ = check(changes)
            values = {name: getattr(settings, name) for name in changes}
            await agent.on_node(lambda: shared.change_all(values))

        assert agent.shared is not None
        shared = agent.shared
        super().__init__(server, engine, agent, change_all)
        self._stopping = stopping
        self.is_relieved = self._is_relieved

    async def health(self, request: web.Request) -> web.Response:
        own = await super().health(request)
        if own.status != 200 and await self._on_node(self._is_any_healthy):
            return web.Response(text="ok\n")
        return own

    async def metrics(self, _: web.Request) -> web.Response:
        answers, failures = await self._ask_workers(METRICS, None)
        body = metrics.render_workers(answers, (member.name for member in failures))
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})

    async def status(self, _: web.Request) -> web.Response:
        figures, missing = await self._figures()
        server = {"node": self._peers.me.server, "processes": self._server.settings.processes}
        return web.json_response(totals.status(figures) | server | missing)

    async def histograms(self, _: web.Request) -> web.Response:
        figures, missing = await self._figures()
        return web.json_response(totals.histograms(figures) | missing)

    async def busiest(self, request: web.Request) -> web.Response:
        seconds, limit = watch_in(request)
        with dispensable(request):
            answers, failures = await self._ask_workers(BUSIEST, (seconds, limit), seconds)
        return _whole_or_partial(
            totals.busiest(itertools.chain(*answers.values()), limit), failures
        )

    async def _figures(self) -> tuple[dict[str, Figures], Json]:
        answers, failures = await self._ask_workers(FIGURES, None)
        if not (figures := {name: each for name, answer in answers.items() for each in answer}):
            raise RequestError(f"No worker answered: {broadcast.causes(failures)}.", 503)
        return figures, {"missing": broadcast.missing(failures)}

    async def _ask_workers(
        self, call: Call[Request, Answer], request: Request, takes: float = 0
    ) -> tuple[dict[str, Answer], Failures]:
        peers, timeout = self._peers, takes + CALL_SECONDS
        answers, failures = await self._on_node(
            lambda: broadcast.ask_all(peers, broadcast.workers(peers), call, request, timeout)
        )
        return {member.name: answer for member, answer in answers.items()}, failures

    async def _is_relieved(self) -> bool:
        await self._stopping.wait()
        return await self._on_node(self._is_any_healthy)

    async def _is_any_healthy(self) -> bool:
        workers = broadcast.workers(self._peers)
        member, *_ = await broadcast.ask_until(
            self._peers, workers, PULSE, None, lambda pulse: pulse.state in HEALTHY, PULSE_SECONDS
        )
        return member is not None


def _whole_or_partial(answer: object, failures: Failures) -> web.Response:
    if failures:
        return web.json_response(_shortfall(failures) | {"partial": answer}, status=503)
    return web.json_response(answer)


def _shortfall(failures: Failures) -> Json:
    error = f"This answer is partial: {broadcast.causes(failures)}."
    return {"error": error, "missing": broadcast.missing(failures)}
