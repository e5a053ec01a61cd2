"""What nodes tell each other so that a device's last announcement is true.

Only a device's holder announces it, and the holder does not know two things:

- Under identify, another node may still have a socket for a device that has left the holder. So
  the holder tells the others, and one that has a socket claims the device and announces it.
- With several apps, an earlier holder may have told another app that the device is online. So a
  node that loses a device passes on which apps are owed a disconnect.

Notes are sent in batches, once. Any thread may add one, and the rest runs on the node's loop.
"""

import asyncio
import time
from collections.abc import Iterable

from bucketwheel.server.cluster.rpc.calls import Call
from bucketwheel.server.cluster.rpc.peers import POLL_SECONDS, Peers
from bucketwheel.server.devices.announcer import OtherNodes
from bucketwheel.server.devices.handlers import Handlers
from bucketwheel.server.loop_calls import Inbox
from bucketwheel.server.runtime import Runtime

BATCH_SECONDS = 0.05  # Also time for a new holder to see its own claim.
NOTES_IN_A_CALL = 500
LAST_NOTES_SECONDS = 0.5  # At a stop.

# An id, and the names of the apps owed a disconnect. With none, the holder has no socket.
Note = tuple[str, list[str]]
NOTES = Call("announcements.notes", list[Note], type(None), needs_lease=False)


class AnnouncementNotes(OtherNodes):
    def __init__(self, runtime: Runtime, peers: Peers) -> None:
        self._runtime = runtime
        self._peers = peers
        self._notes: Inbox[Note] = Inbox(peers.node.calls)
        self._is_sending = False
        peers.answer(NOTES, self._receive)

    def start(self) -> None:
        """Once the node has joined."""
        self._peers.node.calls.call(lambda: self._peers.node.spawn(self._send()))

    def wait_until_sent(self) -> None:
        """After the drain, and before the node leaves."""

        async def wait() -> None:
            deadline = time.monotonic() + LAST_NOTES_SECONDS
            while time.monotonic() < deadline and (
                self._is_sending or self._notes.has_news.is_set()
            ):
                await asyncio.sleep(POLL_SECONDS)

        self._peers.node.run(wait)

    def has_no_socket(self, id: str) -> None:
        if len(self._peers.node.members) > 1:
            self._notes.put((id, []))

    def moved(self, id: str, apps: Iterable[Handlers]) -> None:
        if len(self._runtime.apps) > 1:
            self._notes.put((id, [app.name for app in apps]))

    async def _send(self) -> None:
        while True:
            await self._notes.has_news.wait()
            await asyncio.sleep(BATCH_SECONDS)
            self._is_sending = True
            notes, (_, *others) = self._notes.take_all(), self._peers.everyone()
            await asyncio.gather(
                *(
                    self._peers.ask_all(others, NOTES, notes[start : start + NOTES_IN_A_CALL])
                    for start in range(0, len(notes), NOTES_IN_A_CALL)
                )
            )
            self._is_sending = False

    async def _receive(self, notes: list[Note]) -> None:
        if (engine := self._runtime.engine) is None or engine.has_stopped:
            return
        node, announcer = self._peers.node, engine.registry.announcer
        for id, names in notes:
            if (device := engine.registry.find(id)) is None:
                continue
            if not names:
                if device._connections and device._shares_sockets and not device._is_held:
                    announcer.announce_again(device)
            elif (holder := node.holder_of(id)) and holder.name == node.name:
                announcer.inherit(device, [app for app in self._runtime.apps if app.name in names])
