"""A server's way to the rest of its cluster, for its admin API and for Server.send."""

import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from bucketwheel.fastcore import Raw
from bucketwheel.server.admin.listeners import Door
from bucketwheel.server.cluster.admin import finding
from bucketwheel.server.cluster.admin.handlers import SEND, Answers, Frame
from bucketwheel.server.cluster.rpc.peers import Peers
from bucketwheel.server.cluster.store.base import Unreachable
from bucketwheel.server.devices.connection import commands
from bucketwheel.server.errors import RequestError
from bucketwheel.server.loop_calls import LoopCalls, cross
from bucketwheel.server.server import Server
from bucketwheel.server.supervisor.shared_settings import SharedSettings

T = TypeVar("T")


class Agent:
    def __init__(
        self,
        server: Server,
        peers: Peers,
        doors: Sequence[Door],
        loop_calls: LoopCalls,
        change: Callable[[Mapping[str, Any]], Coroutine[Any, Any, None]],
    ) -> None:
        """Before the node joins. `loop_calls` and `change` are for the server's loop."""
        self.peers = peers
        self.answers = Answers(server, peers)
        self.shared: SharedSettings | None = None  # Only under a supervisor.
        self._loop_calls = loop_calls
        if (me := peers.me).name != me.server:
            # Each life of a supervisor makes its doors anew, and its workers inherit them.
            sockets = [os.fstat(door.listener.fileno()).st_ino for door in doors[:1]]
            self.shared = SharedSettings(
                server,
                peers,
                supervisor=f"{me.machine} {os.getppid()} {sockets}",
                change=lambda news: cross(peers.node.calls, loop_calls, partial(change, news)),
            )

    async def on_node(self, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """From the server's loop."""
        return await cross(self._loop_calls, self.peers.node.calls, function)

    def send(self, id: str, data: bytes) -> None:
        """From any thread but the node's. It blocks only if the socket is on another node."""
        if device := self.answers.to_command(id):
            device.send(data)
        else:
            self._send_elsewhere(id, data)

    def _send_elsewhere(self, id: str, data: bytes) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"a frame must be bytes, not {type(data).__name__}")
        frame = Frame(id, bytes(data), isinstance(data, Raw))
        try:
            self.peers.node.run(lambda: finding.send(self.peers, id, SEND, frame))
        except Unreachable as error:
            raise ConnectionError(f"cannot send to {id!r}: {error}") from None
        except RequestError as error:
            commands.sent += isinstance(error, finding.MaybeSent)
            if error.status == 404:
                raise ConnectionError(
                    f"cannot send to {id!r}: it is offline, and not known"
                ) from None
            raise (ValueError if error.status == 400 else ConnectionError)(str(error)) from None
        commands.sent += 1
