"""A device's life across connections: when to connect, to give up and to send again.

Both clients run this code, one call at a time. It does no I/O of its own, and awaits only its
Link. A call that ends early for any reason, cancellation included, takes its connection with it:
that is why a late reply can never pass for another request's. A cancelled listen() need not.
"""

import itertools
import logging
import math
import ssl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from bucketwheel.clients.conversation import Conversation
from bucketwheel.clients.errors import (
    ClientError,
    ConnectFailed,
    ConnectionLost,
    ReplyTimeout,
)
from bucketwheel.clients.link import Link
from bucketwheel.clients.options import Options
from bucketwheel.clients.wire import check_frames
from bucketwheel.fastcore import FramingError

logger = logging.getLogger(__name__)


class Session:
    def __init__(self, options: Options, link: Link) -> None:
        if options.login:
            check_frames([options.login.frame], options.first_framing)
        self._options = options
        self._link = link
        self._conversation: Conversation | None = None
        self._failures = 0  # Connections lost or not made since the last login.
        self.unasked_frames = 0

    async def connect(self) -> bool:
        before = self._conversation
        return await self._ready(for_replies=False) is not before

    async def pipeline(self, frames: Iterable[bytes], resend: int) -> list[bytes]:
        if resend < 0:
            raise ValueError(f"resend must be a number of times from 0, not {resend!r}")
        frames = list(frames)
        check_frames(frames, self._options.framing)
        replies: list[bytes] = []
        while len(replies) < len(frames):
            try:
                conversation = await self._ready(for_replies=True)
                with self._dropping_on_failure():
                    await conversation.ask(frames, replies)
            except ClientError as error:
                resend -= 1
                if resend < 0 or not isinstance(error, ConnectionLost | ReplyTimeout):
                    error.replies = replies
                    raise
        return replies

    async def send(self, frame: bytes, silent: bool) -> None:
        check_frames([frame], self._options.framing)
        conversation = await self._ready(for_replies=False)
        with self._dropping_on_failure():
            await conversation.tell(frame, silent=silent)

    async def listen(self, seconds: float) -> None:
        if not 0 <= seconds <= math.inf:
            raise ValueError(f"seconds must be a number from 0, not {seconds!r}")
        until = self._link.now() + seconds
        conversation = self._conversation
        if conversation is None or conversation.ended:
            conversation = await self._ready(for_replies=False)
        try:
            await conversation.listen(until)
        except Exception:  # Not a cancellation, which leaves no reply on its way.
            with self._dropping_on_failure():
                raise

    async def close(self, *, quietly: bool = False) -> None:
        """Disconnect. `quietly` logs a failure to see one-way frames off, and does not raise it."""
        try:
            if self._conversation and self._conversation.unconfirmed:
                with self._dropping_on_failure():
                    await self._conversation.finish()
        except ClientError as error:
            if not quietly:
                raise
            _warn_of_loss(error)
        finally:
            self._drop()

    async def _ready(self, *, for_replies: bool) -> Conversation:
        """The present connection if it is still fit for use, or else a new one."""
        if conversation := self._conversation:
            try:
                with self._dropping_on_failure():
                    await conversation.catch_up()
            except ClientError as error:
                if conversation.unconfirmed:
                    _warn_of_loss(error)
            else:
                if conversation.ended:
                    self._failures += 1
                elif conversation.in_step or not for_replies:
                    return conversation
                await self.close(quietly=True)
        return await self._reconnect()

    async def _reconnect(self) -> Conversation:
        options, attempts = self._options, itertools.count(1)
        while True:
            if self._failures:
                await self._link.sleep(options.backoff.delay(self._failures))
            try:
                return await self._open()
            except ClientError:  # A rejected login would only be rejected again.
                self._failures += 1
                raise
            except (OSError, FramingError) as error:
                self._failures += 1
                if next(attempts) == options.backoff.attempts or isinstance(error, ssl.SSLError):
                    raise ConnectFailed(
                        f"cannot connect to {options.address}: {self._cause(error)}"
                    ) from error

    async def _open(self) -> Conversation:
        options = self._options
        conversation = Conversation(options, self._link, self._on_unasked)
        await self._link.open(options.host, options.port, options.timeout, udp=options.udp)
        try:
            await conversation.begin()
        except BaseException:
            self._link.close()
            raise
        self._conversation, self._failures = conversation, 0
        return conversation

    @contextmanager
    def _dropping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, FramingError) as error:
            self._drop()
            self._failures += 1
            kind = ReplyTimeout if isinstance(error, TimeoutError) else ConnectionLost
            raise kind(f"{self._options.address}: {self._cause(error)}") from error
        except BaseException:
            self._drop()
            raise

    def _drop(self) -> None:
        if self._conversation:
            self._conversation = None
            with suppress(OSError):
                self._link.close()

    def _on_unasked(self, frame: bytes) -> None:
        self.unasked_frames += 1

    def _cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer within {self._options.timeout:g} s"
        if isinstance(error, FramingError):
            return f"the server's bytes make no frame: {error}"
        if isinstance(error, OSError) and error.strerror:
            return error.strerror
        return str(error)


def _warn_of_loss(error: ClientError) -> None:
    logger.warning("One-way frames may have been lost: %s", error)
