"""Errors that whoever starts the server can put right, and those that its app may meet."""

import re
import traceback

MAX_ERROR_LENGTH = 1000


class StartupError(Exception):
    """The message names the cause and the fix, so the command shows it without a traceback."""


class SettingError(StartupError, ValueError):
    """A setting does not exist, or cannot have the value it was given."""


class PortTaken(StartupError):
    """Another program listens on the devices' port."""


class Refused(Exception):
    """`identify` raises this to throw its frame away, with no reply. The log gives the message."""


class Damaged(ValueError):
    """From a protocol's decode(): a frame fails its checksum or its own lengths."""


class Superseded(Exception):
    """Another node has the device now, so this frame is neither handled nor acknowledged."""


class LockLost(Exception):
    """This node's lease ran out inside the block, so another may have taken the lock meanwhile."""


class RequestError(Exception):
    """An operator's or another node's request is refused. `status` is as in HTTP."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def without_password(typed: str) -> str:
    """Return a refused value with *** for the user, password and query of any URL in it.

    It need not parse as a URL, and a password may hold any character, so all up to the last @ goes.
    """
    if ":" not in typed:
        return re.sub(r"(?is)(password\s*=).*", r"\1***", typed)  # As in libpq's other form.
    scheme = found[0] if (found := re.match(r"[^:@?]*://", typed)) else ""
    address, has_query, query = typed.removeprefix(scheme).partition("?")
    if "@" in query:  # Either side of the ? may be the password.
        return f"{scheme}***"
    _, has_user, host = address.rpartition("@")
    return scheme + ("***@" if has_user else "") + host + ("?***" if has_query else "")


class NotSent(ConnectionError):
    """The device is offline or has moved, so nothing was sent to it or run for it."""

    def __init__(self, message: str, device_id: str = "") -> None:
        super().__init__(message)
        self.device_id = device_id


def summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()[:MAX_ERROR_LENGTH]
