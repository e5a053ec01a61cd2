"""What the text trackers share that name their device in each frame, and so need no login."""

import re
from collections.abc import Callable

from bucketwheel.server import Connection, Damaged, Device, Reading, Refused
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.base import ANSWER_SECONDS, OnReading, ProtocolApp
from bucketwheel.server.protocols.fields import text
from bucketwheel.server.protocols.text_framers import Marked


class TextApp(ProtocolApp):
    """Stores each frame's readings and then replies, over TCP or UDP."""

    def __init__(
        self,
        name: str,
        framing: Marked,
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
        self._cut = framing.cut_datagram  # A lone frame comes out as it is.
        self.identify(self._identify)
        self.identify_datagram(self._identify_datagram)
        self.message(self._handle)

    def ask(self, device: Device, command: bytes, is_answer: Callable[[bytes], object]) -> str:
        """For a job: send a command, and return its answer. That may hold a position to store."""

        def match(data: bytes) -> bool:
            return any(map(is_answer, self._cut(data)[0]))

        data = device.ask(command, match=match, timeout=ANSWER_SECONDS, handle=True)
        return text(next(filter(is_answer, self._cut(data)[0])))

    def _identify(self, connection: Connection, frame: bytes) -> str:
        try:
            return self.admitted(self._device_of(frame))
        except Damaged as damage:
            raise Refused(str(damage)) from None

    def _identify_datagram(self, connection: Connection, datagram: bytes) -> str:
        frames, _ = self._cut(datagram)
        return self._identify(connection, frames[0] if frames else b"")

    def _handle(self, device: Device, data: bytes) -> bytes | None:
        readings, reply = self._read(device, data)
        self.store_once(device, data, readings)
        return reply or None

    def _read(self, device: Device, data: bytes) -> tuple[list[Reading], bytes]:
        """The readings and the replies of a frame, or of all the frames in a datagram."""
        frames, noise = self._cut(data)
        if noise:
            device.discard(noise, "it makes no frame")
        readings, replies = [], b""
        for index, frame in enumerate(frames):
            if index and not self._names(device, frame):  # Only the first has passed admission.
                device.discard(frame, "it is in this device's datagram, but does not name it")
                continue
            readings += self._decode(frame)
            replies += self._reply_to(frame) or b""
        return readings, replies

    def _names(self, device: Device, frame: bytes) -> bool:
        try:
            return self._device_of(frame) == device.id
        except Damaged:
            return False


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
