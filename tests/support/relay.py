"""A TCP relay on loopback that can be cut, as a network is: nothing passes, and nobody is told."""

import asyncio
import contextlib
import threading
from urllib.parse import urlsplit

from support.waiting import PATIENCE


class Relay:
    """`with Relay(url) as relay:` passes relay.url on to url, from a thread of its own."""

    def __init__(self, url):
        self._target = urlsplit(url)
        assert self._target.hostname == "127.0.0.1"
        self._cut = None  # What marks the connections that are cut.
        self._era = 0  # Connections from an earlier one are lost.
        self._changed = asyncio.Condition()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._server = self._run(asyncio.start_server(self._relay, "127.0.0.1", 0))
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"{self._target.scheme}://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(PATIENCE)
        self._loop.close()

    def cut(self, marked=b""):
        """Hold up every connection, old and new, or only those whose first bytes hold `marked`."""
        self._run(self._change(marked, self._era))

    def mend(self):
        """What was held up arrives late."""
        self._run(self._change(None, self._era))

    def forget(self):
        """As a firewall that restarts: old connections are silent for good, and new ones work."""
        self._run(self._change(None, self._era + 1))

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE)

    async def _change(self, cut, era):
        async with self._changed:
            self._cut, self._era = cut, era
            self._changed.notify_all()

    async def _relay(self, from_client, to_client):
        era, opening = self._era, bytearray()

        def is_open():
            return era == self._era and (self._cut is None or self._cut not in opening)

        async def pump(reader, writer):
            with contextlib.suppress(OSError):
                while True:
                    data = await reader.read(2**16)
                    opening.extend(data[: 1024 - len(opening)])
                    async with self._changed:
                        await self._changed.wait_for(is_open)
                    if not data:
                        break
                    writer.write(data)
                    await writer.drain()
            writer.close()

        with contextlib.ExitStack() as ending, contextlib.suppress(OSError, asyncio.CancelledError):
            ending.callback(to_client.transport.abort)
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target.port)
            ending.callback(to_server.transport.abort)
            await asyncio.gather(pump(from_client, to_server), pump(from_server, to_client))

    async def _close(self):
        self._server.close()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others)
        await asyncio.sleep(0)  # Aborted sockets are closed on the loop's next turn.
