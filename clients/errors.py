"""What a client raises when the server or the network fails it. Misuse is a ValueError."""

from collections.abc import Sequence

QUOTED_BYTES = 80  # Enough of a frame to recognise it in a one-line message.


class ClientError(Exception):
    """A call failed. The client stays usable: its next call connects again."""

    replies: Sequence[bytes] = ()
    """The replies that a pipeline had received: those of its first len(replies) frames."""


class ConnectFailed(ClientError, ConnectionError):
    """No attempt to connect and log in worked."""


class LoginRejected(ClientError, ConnectionError):
    """The server answered the login with something else than its acceptance."""

    reply: bytes = b""


class ConnectionLost(ClientError, ConnectionError):
    """The connection ended. The server may or may not have handled the unanswered frames."""


class ReplyTimeout(ClientError, TimeoutError):
    """The server took too long. It may yet handle the unanswered frames."""


def quote(frame: bytes) -> str:
    """Show the start of a frame as printable ASCII, safe in a terminal or a log."""
    return repr(frame[:QUOTED_BYTES])[1:] + ("..." if len(frame) > QUOTED_BYTES else "")
