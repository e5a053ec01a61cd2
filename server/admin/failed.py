"""The admin API's routes for failed frames: list them, drop them, and run them again.

The work blocks, so each request does it on a thread. A listing or a retry takes one page, and its
answer says where the next begins.
"""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated
from urllib.parse import parse_qs

import msgspec
from aiohttp import web

from bucketwheel.clients.admin import Json
from bucketwheel.server.admin.backend import AdminBackend
from bucketwheel.server.devices.registry import Replay
from bucketwheel.server.errors import RequestError, StartupError
from bucketwheel.server.loop_calls import on_a_thread
from bucketwheel.server.runtime import Runtime
from bucketwheel.server.sinks.failed import LARGEST_ID, FailedFrame, FailedStore, FrameFilter
from bucketwheel.server.storage import write_lock

POLL_SECONDS = 0.01

Id = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_ID)]


class FailedRequest(msgspec.Struct, forbid_unknown_fields=True):
    device: str | None = None
    ids: list[Id] = []
    after: Id = 0
    up_to: Id | None = None  # So that a retry ends, although frames go on failing.

    @property
    def chosen(self) -> FrameFilter:
        return FrameFilter(self.device, self.ids)


class FailedRoutes:
    def __init__(self, runtime: Runtime, backend: AdminBackend) -> None:
        self._runtime = runtime
        self._backend = backend

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/failed", self.page),
            web.post("/failed/drop", self.drop),
            web.post("/failed/retry", self.retry),
            web.post("/failed/skip", self.skip),
        ]

    async def page(self, request: web.Request) -> web.Response:
        def page(store: FailedStore, asked: FailedRequest) -> Json:
            frames = store.page(asked.chosen, asked.after)
            return {"frames": [each.describe() for each in frames], "next": _last_id(frames)}

        return await self._answer(page, lambda: _query_of(request))

    async def drop(self, request: web.Request) -> web.Response:
        body = await request.read()
        return await self._answer(
            lambda store, asked: {"dropped": store.drop(asked.chosen)}, lambda: json.loads(body)
        )

    async def retry(self, request: web.Request) -> web.Response:
        body = await request.read()
        return await self._answer(self._retry_page, lambda: json.loads(body))

    async def skip(self, _: web.Request) -> web.Response:
        return web.json_response({"skipped": await self._backend.skip_suspects()})

    async def _answer(
        self, work: Callable[[FailedStore, FailedRequest], Json], given: Callable[[], object]
    ) -> web.Response:
        failed = self._runtime.running_engine.failed
        assert failed is not None  # The admin API needs a data folder too.
        try:
            asked = msgspec.convert(given(), FailedRequest, strict=False)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise RequestError(
                f'Send JSON, such as {{}} or {{"ids": [7]}}: {error}.', 400
            ) from None
        try:
            answer = await on_a_thread(lambda: work(failed.store, asked), self._runtime.loop_calls)
        except StartupError as error:
            raise RequestError(str(error), 503) from None
        return web.json_response(answer)

    def _retry_page(self, store: FailedStore, asked: FailedRequest) -> Json:
        # The lock keeps two retries, on any workers, from running the same frame.
        with write_lock(store.path.with_suffix(".retry"), is_shared=True) as lock, lock:
            up_to = store.newest_id() if asked.up_to is None else asked.up_to
            # Another app's frames run only if they are named, as after a rename of its module.
            names = [] if asked.ids else [app.name for app in self._runtime.apps]
            chosen = replace(asked.chosen, apps=names)
            frames = store.page(chosen, asked.after, up_to)
            if self._runtime.is_stopping:
                raise RequestError("The server is stopping, so the other frames stay.", 503)
            replay = self._runtime.running_engine.replay(frames)
            self._follow(replay, frames, store)
        failed = sum(each.error is not None for each in replay.stand_ins)
        handled = len(frames) - failed
        return {"handled": handled, "failed": failed, "next": _last_id(frames), "up_to": up_to}

    def _follow(self, replay: Replay, frames: list[FailedFrame], store: FailedStore) -> None:
        """Update each frame's entry once it is finished. One that is not stays as it is."""
        engine, failure = self._runtime.running_engine, None
        running = {each.id: it for each, it in zip(frames, replay.stand_ins, strict=True)}
        while running:
            if engine.has_stopped:
                raise RequestError("The server has stopped, so the other frames stay.", 503)
            time.sleep(POLL_SECONDS)
            finished = [id for id, stand_in in running.items() if stand_in.is_finished]
            try:
                if finished:
                    store.note_retries({id: running.pop(id).error for id in finished})
            except StartupError as error:
                failure = error
        engine.registry.end_replay(replay)
        if failure is not None:
            raise failure


def _query_of(request: web.Request) -> Json:
    query = parse_qs(request.rel_url.raw_query_string, errors="surrogatepass")
    return {name: values if name == "ids" else values[-1] for name, values in query.items()}


def _last_id(frames: list[FailedFrame]) -> int | None:
    return frames[-1].id if frames else None
