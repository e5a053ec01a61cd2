"""A node's taps cover every node: each poll is passed on to all of them."""

from collections.abc import Mapping

from bucketwheel.clients.admin import Json
from bucketwheel.server.admin.tap_source import TapPage, TapRequest, TapSource
from bucketwheel.server.cluster.rpc.calls import Call, CallRefused
from bucketwheel.server.cluster.rpc.peers import Peers, missing
from bucketwheel.server.loop_calls import cross
from bucketwheel.server.runtime import Runtime

# A node that is starting has no connections, and answers with an empty list.
POLL = Call("tap.poll", TapRequest, list[TapPage], needs_lease=False)
END = Call("tap.end", str, type(None), needs_lease=False)


class ClusterTapSource(TapSource):
    def __init__(self, runtime: Runtime, peers: Peers) -> None:
        super().__init__(runtime)
        self._peers = peers
        peers.answer(POLL, self._answer_poll)
        peers.answer(END, self._answer_end)

    async def poll(self, asked: TapRequest) -> tuple[Mapping[str | None, TapPage], list[Json]]:
        peers = self._peers
        answers, failures = await cross(
            self._runtime.loop_calls,
            peers.node.calls,
            lambda: peers.ask_all(peers.everyone(), POLL, asked),
        )
        for error in failures.values():
            if isinstance(error, CallRefused) and not answers:
                raise error
        pages: dict[str | None, TapPage] = {
            member.name: page for member, answer in answers.items() for page in answer
        }
        return pages, missing(failures)

    async def end(self, id: str) -> None:
        """On a node that does not hear this, the tap ends for want of polls."""
        peers = self._peers
        await cross(
            self._runtime.loop_calls,
            peers.node.calls,
            lambda: peers.ask_all(peers.everyone(), END, id),
        )

    # On the node's loop

    async def _answer_poll(self, asked: TapRequest) -> list[TapPage]:
        if self._runtime.engine is None:
            return []
        here, there = self._peers.node.calls, self._runtime.loop_calls
        return [await cross(here, there, lambda: self.poll_here(asked))]

    async def _answer_end(self, id: str) -> None:
        if self._runtime.engine is not None:
            await cross(self._peers.node.calls, self._runtime.loop_calls, lambda: self.end_here(id))
