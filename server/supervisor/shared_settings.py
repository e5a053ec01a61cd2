"""What `set` has changed under one supervisor. The store keeps it, and each worker applies it.

So a worker that starts later, or that was frozen at the time, has it too. The record names one run
of the supervisor, and means nothing to the workers of the next. All but adopt_at_start() runs on
the node's loop.
"""

import asyncio
from collections.abc import Set
from contextlib import suppress
from functools import partial

import msgspec

from bucketwheel.clients.admin import Json
from bucketwheel.server.cluster.rpc.calls import Call
from bucketwheel.server.cluster.rpc.peers import Peers, causes
from bucketwheel.server.cluster.store import Put, StoreError, Transaction
from bucketwheel.server.errors import RequestError, SettingError
from bucketwheel.server.logs import log
from bucketwheel.server.loop_calls import cross
from bucketwheel.server.runtime import Runtime

VERSION = 1
REFUSED = 400

# Answered once the worker has tried the record of that revision. False if it is not running.
ADOPT = Call("admin.adopt", int, bool)


class SettingsRecord(msgspec.Struct):
    supervisor: str
    changes: Json
    version: int = VERSION


class SharedSettings:
    def __init__(self, runtime: Runtime, peers: Peers, supervisor: str) -> None:
        """Before the node joins. `supervisor` names this run of the supervisor."""
        self._runtime = runtime
        self._peers = peers
        self._node = node = peers.node
        self._supervisor = supervisor
        self._given = runtime.settings
        self._table = node.cache.table(
            "settings",
            lambda entry: (entry.modified, msgspec.json.decode(entry.value, type=SettingsRecord)),
        )
        self._following = asyncio.Lock()  # Guards the next three.
        self._tried = 0  # A revision.
        self._failure: str | None = None
        self._adopted: Json = {}
        self._table.listeners.append(self._notice)
        node.nodes.listeners.append(self._notice)  # Which shows when this one begins to run.
        peers.answer(ADOPT, self._adopt)

    def adopt_at_start(self) -> None:
        """On the server's thread, before it runs."""
        _, changes = self._current()
        with suppress(SettingError):  # It is tried again once the worker runs, and logged then.
            self._runtime.change_before_start(changes)
            self._adopted = changes

    async def change_all(self, changes: Json) -> None:
        """The changes are valid. Raises RequestError, which says who has changed and who not."""
        if not self._node.lease.is_valid:
            raise RequestError("Nothing was changed: the server is in doubt of its lease.", 503)
        try:
            revision = None
            while revision is None:
                latest, before = self._current()
                revision = await self._write(latest, before | changes)
        except (StoreError, TimeoutError) as error:
            cause = str(error).rstrip(".") or "the cluster's store is slow"
            raise RequestError(f"The change may not have been made: {cause}.", 503) from None
        # The watch cache now shows every worker that joined too early to start with the change.
        workers = self._peers.workers()
        answers, failures = await self._peers.ask_all(workers, ADOPT, revision, None)
        changed = [member.name for member, is_running in answers.items() if is_running]
        if changed and not failures:
            return
        refusals = [
            each
            for each in failures.values()
            if isinstance(each, RequestError) and each.status == REFUSED
        ]
        if not changed and len(refusals) == len(failures):
            with suppress(StoreError, TimeoutError):
                await self._write(revision, before)
                why = refusals[0] if refusals else "Nothing was changed: the server is stopping."
                raise RequestError(str(why), REFUSED)
        raise RequestError(
            f"Changed on {', '.join(changed) or 'no worker yet'}, and for workers that start "
            "later. "
            + " ".join(f"Not on {m.name}: {causes({m: e})}." for m, e in failures.items()),
            503,
        )

    def _current(self) -> tuple[int, Json]:
        revision, record = self._table.rows.get(self._node.lease.me.server, (0, None))
        is_ours = record and (record.supervisor, record.version) == (self._supervisor, VERSION)
        return revision, record.changes if record and is_ours else {}

    async def _write(self, expected: int, changes: Json) -> int | None:
        """Returns None if another worker wrote first.

        Either way, the watch cache shows the write.
        """
        key = self._table.key(self._node.lease.me.server)
        put = Put(key, msgspec.json.encode(SettingsRecord(self._supervisor, changes)))
        (revision,) = await self._node.store.transact([Transaction({key: expected}, [put])])
        async with asyncio.timeout(self._given.lease):
            if revision is not None:
                await self._node.cache.reach(revision)
            while self._current()[0] == expected:
                await self._node.cache.reach(self._node.cache.revision + 1)
        return revision

    def _notice(self, names: Set[str]) -> None:
        if self._node.name in names or self._node.lease.me.server in names:
            self._node.spawn(self._follow())

    async def _adopt(self, revision: int) -> bool:
        try:
            async with asyncio.timeout(self._given.lease):
                await self._node.cache.reach(revision)
        except TimeoutError:
            raise RequestError("it has yet to hear of the change", 503) from None
        await self._follow()
        if self._is_running and self._failure:
            raise RequestError(self._failure, REFUSED)
        return self._is_running

    @property
    def _is_running(self) -> bool:
        return self._node.lease.me.state == "running" and not self._runtime.is_stopping

    async def _follow(self) -> None:
        async with self._following:
            revision, changes = self._current()
            if revision == self._tried or not self._is_running:
                return
            self._tried, self._failure = revision, None
            wanted = {name: getattr(self._given, name) for name in self._adopted} | changes
            now = self._runtime.settings
            try:
                if news := {k: v for k, v in wanted.items() if getattr(now, k, None) != v}:
                    change = partial(self._runtime.change, news)
                    await cross(self._node.calls, self._runtime.loop_calls, change)
                self._adopted = changes
            except Exception as error:  # Loading a module:Class runs a user's code.
                is_plain = isinstance(error, SettingError | RequestError)
                self._failure = str(error) if is_plain else repr(error)
                log.error("could not follow `set`: %s", self._failure, exc_info=not is_plain)
