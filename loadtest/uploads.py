"""Send each device's bytes in one stream to 127.0.0.1, half-close, and wait for the server's close.

The server closes only when it has handled them all, so this can time a protocol with no replies.
"""

import selectors
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from bucketwheel.loadtest.load import own_address

READ_BYTES = 1 << 16


@dataclass
class Upload:
    unsent: memoryview
    replies: bytearray = field(default_factory=bytearray)
    seconds: float = 0.0  # From the first byte of any device to the close of this one.


def upload(port: int, streams: Sequence[bytes], timeout: float) -> list[Upload]:
    """Raises OSError, which is TimeoutError if no byte has moved for `timeout` seconds."""
    uploads = [Upload(memoryview(stream)) for stream in streams]
    with selectors.DefaultSelector() as selector, ExitStack() as sockets:
        for number, each in enumerate(uploads):
            source = str(own_address(number)), 0
            connection = socket.create_connection(("127.0.0.1", port), timeout, source)
            sockets.enter_context(connection).setblocking(False)
            selector.register(connection, selectors.EVENT_READ | selectors.EVENT_WRITE, each)
        start = time.perf_counter()
        while selector.get_map():
            if not (ready := selector.select(timeout)):
                raise TimeoutError(f"the server neither read nor closed for {timeout:g} s")
            for key, events in ready:
                assert isinstance(key.fileobj, socket.socket)
                with suppress(BlockingIOError):
                    _move_bytes(selector, key.fileobj, key.data, events)
                key.data.seconds = time.perf_counter() - start
    return uploads


def _move_bytes(
    selector: selectors.BaseSelector, connection: socket.socket, upload: Upload, events: int
) -> None:
    if events & selectors.EVENT_WRITE:
        upload.unsent = upload.unsent[connection.send(upload.unsent) :]
        if not upload.unsent:
            connection.shutdown(socket.SHUT_WR)
            selector.modify(connection, selectors.EVENT_READ, upload)
    if events & selectors.EVENT_READ:
        chunk = connection.recv(READ_BYTES)
        upload.replies += chunk
        if not chunk and upload.unsent:
            raise ConnectionError("the server closed the connection before all was sent")
        if not chunk:
            selector.unregister(connection)
