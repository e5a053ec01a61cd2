"""What the text trackers share that name their device in each frame, and so need no login."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from bucketwheel.fastcore import FrameStream
from bucketwheel.server import Connection, Device, Framer, Reading, Refused
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.base import ANSWER_SECONDS, Damaged, OnReading, ProtocolApp
from bucketwheel.server.protocols.fields import text


class TextApp(ProtocolApp):
    """Stores each frame's readings and then replies, over TCP or UDP."""

    def __init__(
        self,
        name: str,
        framing: Framer,
        admit: Admit | None,
        on_reading: OnReading | None,
        *,
        device_of: Callable[[bytes], str],
        decode: Callable[[bytes], list[Reading]],
        reply_to: Callable[[bytes], bytes | None],
        resends: bool = False,
    ) -> None:
        """device_of(frame) raises Damaged for a frame that names no device, as decode does."""
        super().__init__(name, framing, admit, on_reading, resends=resends)
        self._device_of, self._decode, self._reply_to = device_of, decode, reply_to
        self.identify(self._identify)
        self.identify_datagram(self._identify_datagram)
        self.message(self._handle)

    def ask(self, device: Device, command: bytes, is_answer: Callable[[bytes], object]) -> str:
        """For a job: send a command, and return its answer once that is stored.

        An answer skips the handler, yet it may hold a position, and want a reply.
        """
        connection = device.connection
        answer = device.ask(
            command,
            match=lambda data: any(map(is_answer, self._frames(connection, data))),
            timeout=ANSWER_SECONDS,
        )
        frames = self._own_frames(device, connection, answer)
        readings = [reading for frame in frames for reading in self._decode(frame)]
        if (on_reading := self._on_reading) is not None:
            device.call(lambda: [on_reading(device, reading) for reading in readings])
        for reading in readings:
            self.readings.put(reading)  # Outside a turn, this waits for the commit.
        if reply := self._replies_to(frames):
            with suppress(ConnectionError):  # The command has succeeded all the same.
                connection.send(reply)
        return text(next(filter(is_answer, self._frames(connection, answer))))

    def _identify(self, connection: Connection, frame: bytes) -> str:
        try:
            return self.admitted(self._device_of(frame))
        except Damaged as damage:
            raise Refused(str(damage)) from None

    def _identify_datagram(self, connection: Connection, datagram: bytes) -> str:
        return self._identify(connection, next(frames_in(self.framing, datagram), b""))

    def _handle(self, device: Device, data: bytes) -> bytes | None:
        connection = device.connection
        if connection.transport != "udp":
            self.store_once(device, data, self._decode(data))
            return self._reply_to(data)
        frames = self._own_frames(device, connection, data)
        self.store_once(device, data, [each for frame in frames for each in self._decode(frame)])
        return self._replies_to(frames)

    def _frames(self, connection: Connection, data: bytes) -> list[bytes]:
        return list(frames_in(self.framing, data)) if connection.transport == "udp" else [data]

    def _own_frames(self, device: Device, connection: Connection, data: bytes) -> list[bytes]:
        """Only a datagram's first frame has passed admission, so the rest must be that device's."""
        frames = []
        for frame in self._frames(connection, data):
            with suppress(Damaged):
                if self._device_of(frame) == device.id:
                    frames.append(frame)
                    continue
            device.discard(frame, "it is in this device's datagram, but does not name it")
        return frames

    def _replies_to(self, frames: list[bytes]) -> bytes | None:
        return b"".join(filter(None, map(self._reply_to, frames))) or None


def frames_in(framing: Framer, datagram: bytes) -> Iterator[bytes]:
    """No framer has run on a datagram, which may hold several frames and line endings."""
    stream = FrameStream(framing)
    stream.feed(datagram)
    while (frame := stream.next_frame(eof=True)) is not None:
        yield frame


def head_of(pattern: re.Pattern[bytes], frame: bytes) -> re.Match[bytes]:
    """Match the start of a frame, which names its device."""
    if (head := pattern.match(frame)) is None:
        raise Damaged("it names no device")
    return head


def command_bytes(line: str, markers: str) -> bytes:
    """Raises ValueError for text that would not reach the device as one command."""
    if not (line and line.isascii() and line.isprintable()) or set(line) & set(markers):
        raise ValueError(f"a command is printable ASCII, with none of {markers} inside it")
    return line.encode()
