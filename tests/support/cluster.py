"""Several servers in the test's own process, as the nodes of one cluster."""

import asyncio
import itertools
import socket
import threading
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import uvloop

from bucketwheel.server.cluster.records import Role
from bucketwheel.server.cluster.store import Unreachable
from bucketwheel.server.cluster.store.memory import Memory
from bucketwheel.server.cluster_wiring import ClusterWiring
from bucketwheel.server.loop_calls import LoopCalls
from bucketwheel.server.supervisor import store as supervisors
from bucketwheel.server.supervisor.worker import WorkerWiring


class SharedMemory:
    """One Memory on a thread of its own, which any loop reaches through connect()."""

    def __init__(self):
        self.memory = Memory()
        self._calls = LoopCalls()
        self._serving = set()

    @contextmanager
    def running(self):
        started, stop = threading.Event(), asyncio.Event()

        async def serve():
            with self._calls.serving():
                started.set()
                await stop.wait()

        thread = threading.Thread(target=uvloop.run, args=[serve()], daemon=True)
        thread.start()
        started.wait()
        try:
            yield self
        finally:
            self._calls.call(stop.set)
            thread.join()

    def connect(self):
        ours, theirs = socket.socketpair()
        self._calls.call(
            lambda: self._serving.add(asyncio.create_task(supervisors.serve(self.memory, ours)))
        )
        return supervisors.connect(theirs)

    def run(self, function):
        """Return what `await function(memory)` does."""
        return self._calls.run(lambda: function(self.memory), RuntimeError("it has stopped"))


class Link:
    """One node's way to the store. While it is cut, calls fail and the watch is silent."""

    def __init__(self, connect, may_end_leases_early=False):
        self.may_end_leases_early = may_end_leases_early
        self._connect = connect
        self.is_cut = False
        self.is_behind = False  # Then only the watch is.

    @asynccontextmanager
    async def connect(self):
        async with self._connect() as self._store:
            yield self

    def __getattr__(self, verb):
        async def call(argument):
            answer = None if self.is_cut else await getattr(self._store, verb)(argument)
            if self.is_cut:  # Perhaps only since it was asked.
                raise Unreachable("the link is cut")
            return answer

        return call

    async def watch(self, prefix):
        async for update in self._store.watch(prefix):
            while self.is_cut or self.is_behind:
                await asyncio.sleep(0.002)
            yield update


class Cluster:
    def __init__(self, serve, store):
        self.store = store
        self.may_end_leases_early = False  # What the nodes that are added next take the store for.
        self._serve = serve
        self._names = (f"node-{number}" for number in itertools.count(1))

    def add(self, app, name=None, server=None, admin_listeners=None, slot=None, **settings):
        """Start a node, or a worker if given admin_listeners. Its Harness has `node` and `link`."""
        name = name or next(self._names)
        link = Link(self.store.connect, self.may_end_leases_early)
        role = Role(name, link.connect, server or name, slot and slot.number)
        wiring = partial(ClusterWiring, role=role)
        if admin_listeners is not None:
            wiring = partial(WorkerWiring, role=role, admin_listeners=admin_listeners, slot=slot)
        harness = self._serve(app, wiring=wiring, **settings)
        harness.link, harness.node = link, harness.server.wiring.node
        return harness

    def cut_off(self, harness):
        """As if its lease had run out while it could not reach the store, with no real wait."""
        harness.link.is_cut = True
        lease = harness.node.lease

        async def doubt():
            lease._set_valid_until(0)

        harness.node.run(doubt)
        self.store.run(lambda memory: memory.revoke(lease.id))

    def mend(self, harness):
        harness.link.is_cut = False
