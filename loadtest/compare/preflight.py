"""Hold three short conversations with the app, to learn how it answers or why it will not.

    nothing              ->  its greeting, if it has one
    the login            ->  and the login's reply, if it has one
    the login, frames    ->  and a reply to each

Each ends with a half-close, on which the server answers what it has and closes. So silence is
known at once, and is never mistaken for slowness.
"""

import socket
from contextlib import suppress
from dataclasses import replace

from bucketwheel.clients.admin import AdminClient, AdminError
from bucketwheel.clients.errors import quote
from bucketwheel.clients.text import counted
from bucketwheel.fastcore import FixedSize, Framer, FrameStream
from bucketwheel.loadtest.compare.frames import cut, is_frames, on_the_wire
from bucketwheel.loadtest.compare.results import CannotCompare
from bucketwheel.loadtest.compare.stage import hook_errors, last_words
from bucketwheel.loadtest.launch import Launched
from bucketwheel.loadtest.load import Load, for_device

FRAMES = 10
MAX_REPLY_BYTES = 256 * 2**20
LOG_LINES = 12
ONE_EACH = (
    "compare times one reply to each frame. Choose frames that get one with --send or --frames, "
    "or describe the conversation in a --locustfile."
)


class AppFailed(CannotCompare):
    """It may yet work under another paradigm."""


def preflight(server: Launched, load: Load) -> Load:
    """Return the load, told what the app says and how to count its replies."""
    login_framing = load.login_framing or load.framing
    frames = load.frames[:FRAMES]
    requests = b"".join(on_the_wire(frame, 0, load.framing) for frame in frames)

    greeting = _converse(server, b"", load.timeout)
    login, welcome = b"", b""
    if load.login is not None:
        login = on_the_wire(load.login, 0, login_framing)
        welcome = _converse(server, login, load.timeout)
    everything = _converse(server, login + requests, load.timeout)
    _check_hooks(server)

    welcome = _after(welcome, greeting, login_framing) if welcome else b""
    # A framer with state has read the login by the time that it encodes the login's reply.
    welcome_framing = login_framing
    if not is_frames(welcome, 1, login_framing) and is_frames(welcome, 1, load.framing):
        welcome_framing = load.framing
    replies = _after(_after(everything, greeting, login_framing), welcome, welcome_framing)
    if not replies and load.login is not None and _was_rejected(server):
        answer = f" with {quote(welcome)}" if welcome else ""
        raise CannotCompare(
            f"The app refused the login {quote(for_device(load.login, 0))}{answer}. "
            "Give one that it accepts, such as --login 'ID meter-{device}'."
        )
    if not replies:
        raise CannotCompare(f"The app gave no reply to {quote(frames[0])}. {ONE_EACH}")

    opening_framing = login_framing
    if welcome and not (greeting and is_frames(greeting + welcome, 2, login_framing)):
        opening_framing = _framing_of(welcome, 1, welcome_framing)
    if greeting and not is_frames(greeting, 1, opening_framing):
        raise CannotCompare(f"The app's greeting {quote(greeting)} is not one frame. {ONE_EACH}")
    reply_framing = _framing_of(replies, len(frames), load.framing)
    for frame, reply in zip(frames, cut(replies, reply_framing) or (), strict=True):
        if reply.startswith(b"ERR") if load.expect is None else reply != load.expect:
            raise AppFailed(
                f"The app answered {quote(frame)} with {quote(reply)}, which counts as an error. "
                "Check --send, --frames and --expect."
            )
    return replace(
        load,
        greeting=bool(greeting),
        login_reply=bool(welcome),
        login_reply_framing=opening_framing,
        reply_framing=reply_framing,
    )


def _converse(server: Launched, data: bytes, timeout: float) -> bytes:
    heard = bytearray()
    try:
        with (
            suppress(ConnectionError),
            socket.create_connection(("127.0.0.1", server.port), timeout) as device,
        ):
            device.sendall(data)
            device.shutdown(socket.SHUT_WR)
            while len(heard) < MAX_REPLY_BYTES and (chunk := device.recv(1 << 16)):
                heard += chunk
    except TimeoutError:
        raise CannotCompare(
            f"The app gave no reply for {timeout:g} s, and is still working. "
            "If it is that slow, raise --timeout and --seconds."
        ) from None
    return bytes(heard)


def _check_hooks(server: Launched) -> None:
    try:
        if not hook_errors(server):
            return
        outcome = "The app raised an error"
    except AdminError:
        outcome = "The server crashed"
    log = last_words(server, LOG_LINES)
    raise AppFailed(
        f"{outcome} on this load. If it expects other frames, give them with --send, --frames or "
        "--login." + (f" Its log ends:\n{log}" if log else "")
    )


def _was_rejected(server: Launched) -> bool:
    return bool(AdminClient(server.scratch).status()["closes"].get("rejected"))


def _after(heard: bytes, first: bytes, framing: Framer) -> bytes:
    """Drop the frame that was `first` last time. It may hold a counter, so its size may differ."""
    if not first or not cut(first, framing):
        return heard[len(first) :]
    stream = FrameStream(framing)
    stream.feed(heard)
    stream.next_frame()
    return heard[len(heard) - stream.unfinished :].removeprefix(b"\n" * first.endswith(b"\r\n"))


def _framing_of(replies: bytes, count: int, framing: Framer) -> Framer:
    frames = cut(replies, framing)
    if frames is not None and len(frames) == count:
        return framing
    if frames is None and len(replies) % count == 0:
        return FixedSize(len(replies) // count)  # Such as a tracker's bare acknowledgement.
    found = "bytes that its framer cannot cut" if frames is None else f"{len(frames):,}"
    raise CannotCompare(f"Replies to {counted(count, 'frame')}: the app gave {found}. {ONE_EACH}")
