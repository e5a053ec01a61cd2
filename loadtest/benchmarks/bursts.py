"""Send each device's frames to a server on loopback, and time the replies. One thread does all."""

import selectors
import socket
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field

PATIENCE_SECONDS = 20.0


@dataclass
class Sender:
    """A device whose every line gets one line in reply."""

    frames: int = 1
    frame: bytes = b"x"
    delay: float = 0.0  # From the start of the burst to its first frame.
    window: int | None = None  # The most frames that it leaves unanswered; None sends all at once.
    group: str | None = None
    priority: float | None = None
    deadline: float | None = None
    # Filled in by send_burst(), in seconds from the start of the burst.
    sent_at: float = 0.0
    answered_at: list[float] = field(default_factory=list)

    @property
    def wait(self) -> float:
        """From its first frame to its last reply."""
        return self.answered_at[-1] - self.sent_at


def send_burst(port: int, senders: list[Sender]) -> None:
    """Each logs in with its index in the list. Returns once every frame has been answered."""
    with ExitStack() as resources:
        selector = resources.enter_context(selectors.DefaultSelector())
        for index, sender in enumerate(senders):
            peer = socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)
            resources.enter_context(peer).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.sendall(b"%d\n" % index)
            peer.recv(1)
            selector.register(peer, selectors.EVENT_READ, (peer, sender))
        _exchange(selector)


def _exchange(selector: selectors.BaseSelector) -> None:
    pairs = [key.data for key in selector.get_map().values()]
    due = deque(sorted(pairs, key=lambda pair: pair[1].delay))
    unanswered = sum(sender.frames for _, sender in pairs)
    start = time.monotonic()
    while unanswered:
        if (now := time.monotonic() - start) > PATIENCE_SECONDS:
            raise TimeoutError(f"{unanswered} frames were never answered")
        if due and due[0][1].delay <= now:
            peer, sender = due.popleft()
            sender.sent_at = now
            peer.sendall((sender.frame + b"\n") * (sender.window or sender.frames))
        for key, _ in selector.select(max(0, due[0][1].delay - now) if due else 1):
            peer, sender = key.data
            replies = peer.recv(1 << 16).count(b"\n")
            unsent = sender.frames - len(sender.answered_at) - (sender.window or sender.frames)
            sender.answered_at += [time.monotonic() - start] * replies
            unanswered -= replies
            if unsent > 0:
                peer.sendall((sender.frame + b"\n") * min(replies, unsent))
