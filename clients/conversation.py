"""One connection, from its login to its close. All I/O and all waiting go through a Link.

Replies are matched to requests by order alone. So after any exception the owner must close the
link, and it may ask for replies only while `in_step` holds. Every wait also reads, so a server
that stops reading until its replies are taken cannot deadlock it. A command is answered when it
is read, and never counts as a reply.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from bucketwheel.clients.errors import LoginRejected, quote
from bucketwheel.clients.link import Link
from bucketwheel.clients.options import Options
from bucketwheel.clients.wire import Wire, check_frames

WRITE_AHEAD_BYTES = 1 << 16  # How much of a pipeline is encoded ahead of the socket.


class Conversation:
    """Raises OSError (TimeoutError among them) and FramingError as they come."""

    def __init__(self, options: Options, link: Link, on_unasked: Callable[[bytes], None]) -> None:
        self._options = options
        self._link = link
        self._on_unasked = on_unasked
        self._wire = Wire(options)
        self._strays_possible = False  # The reply to a one-way frame may be on its way.
        self._finishing = False  # Nothing more can be written.
        self.unconfirmed = False  # No reply has shown that the last one-way frame arrived.

    @property
    def ended(self) -> bool:
        return self._wire.ended

    @property
    def in_step(self) -> bool:
        """Whether the next frame to arrive would answer the next request."""
        return not self._strays_possible and not self._wire.frames.unfinished

    async def begin(self) -> None:
        """Shake hands, take the greeting and log in, as far as the options ask."""
        deadline = self._deadline()
        while self._wire.handshaking:
            await self._move_bytes(deadline)
        if self._options.greeting:
            await self._read(deadline)
        if login := self._options.login:
            self._wire.write(login.frame)
            if login.reply is not None and not login.accepts(reply := await self._read(deadline)):
                error = LoginRejected(f"{self._options.address} rejected the login: {quote(reply)}")
                error.reply = reply
                raise error
            if login.framing:
                self._wire.frames.switch(self._options.framing)
        self._take_unasked()
        await self._flush(deadline)

    async def ask(self, frames: Sequence[bytes], replies: list[bytes]) -> None:
        """Send the frames that have no reply yet, and append each reply as it comes."""
        wire, written, deadline = self._wire, len(replies), self._deadline()
        while len(replies) < len(frames):
            while written < len(frames) and len(wire.outgoing) < WRITE_AHEAD_BYTES:
                wire.write(frames[written])
                written += 1
            await self._move_bytes(deadline)
            while len(replies) < written and (reply := self._next_reply()) is not None:
                replies.append(reply)
                deadline = self._deadline()
                self.unconfirmed = False
        self._take_unasked()
        with suppress(OSError):  # The replies are in. The next call finds what is wrong.
            await self._flush(deadline)

    async def tell(self, frame: bytes, *, silent: bool) -> None:
        """Hand a frame to the kernel, and expect no reply."""
        self._strays_possible |= not silent
        self.unconfirmed = not self._options.udp  # No half-close could confirm a datagram.
        self._wire.write(frame)
        await self._flush(self._deadline())

    async def catch_up(self) -> None:
        """Read what came between calls, the server's close included, without waiting for more."""
        deadline = self._deadline()
        self._take_unasked()
        while not self.ended and self._receive():
            self._take_unasked()
            if self._link.now() >= deadline:
                raise TimeoutError
            await self._link.wait(0, writing=False)
        if not self.ended:
            await self._flush(deadline)

    async def listen(self, until: float) -> None:
        """Answer commands until then. It owes no reply, so it alone is safe to cancel."""
        await self._flush(self._deadline())
        while not self.ended and (seconds := until - self._link.now()) > 0:
            await self._link.wait(seconds, writing=False)
            if self._receive():
                self._take_unasked()
                await self._flush(self._deadline())
        if self.ended:
            raise ConnectionError("the server closed the connection")

    async def finish(self) -> None:
        """Half-close and wait for the server's close.

        Closing outright with a frame unread would reset the connection, and with it the one-way
        frames that the server has yet to read.
        """
        deadline = self._deadline()
        self._finishing = True
        self._wire.write_end()
        await self._flush(deadline)
        self._link.half_close()
        while not self.ended:
            await self._move_bytes(deadline)
            self._take_unasked()

    async def _read(self, deadline: float) -> bytes:
        while (frame := self._wire.read()) is None:
            await self._move_bytes(deadline)
        return frame

    async def _flush(self, deadline: float) -> None:
        while self._wire.outgoing:
            await self._move_bytes(deadline)
            self._take_unasked()

    def _take_unasked(self) -> None:
        while (frame := self._next_reply()) is not None:
            self._on_unasked(frame)

    def _next_reply(self) -> bytes | None:
        """The next frame that is no command. Answers to those before it are left to be flushed."""
        options = self._options
        while (frame := self._wire.read()) is not None and options.is_command(frame):
            if options.commands is None or self._finishing:
                self._on_unasked(frame)
            elif (answer := options.commands.answer(frame)) is not None:
                check_frames([answer], options.framing)
                self._wire.write(answer)
        return frame

    async def _move_bytes(self, deadline: float) -> None:
        """Send and receive what can be, waiting only if nothing could be sent."""
        if self.ended:
            raise ConnectionError("the server closed the connection")
        seconds = deadline - self._link.now()
        if seconds <= 0:
            raise TimeoutError
        outgoing = self._wire.outgoing
        try:
            sent = self._link.send(self._wire.next_write()) if outgoing else 0
        except OSError:
            if self._receive() and not self.ended:  # Replies that beat the failure still count.
                return
            raise
        self._wire.mark_sent(sent)
        await self._link.wait(0 if sent else seconds, writing=bool(outgoing))
        self._receive()

    def _receive(self) -> bool:
        chunk = self._link.receive()
        if chunk is not None:
            self._wire.feed(chunk)
        return chunk is not None

    def _deadline(self) -> float:
        return self._link.now() + self._options.timeout
