"""Decide how much of a tap's record may be shown. No I/O.

Each record is judged alone, and one that cannot be judged is masked.
"""

from collections.abc import Callable, Iterable

from bucketwheel.fastcore.tap import Recorded
from bucketwheel.server.devices.handlers import Handlers

LONGEST_SEARCHED_BYTES = 2048  # Longer input that may hold a login is masked without a search.
WINDOW_BYTES = 256  # Enough to tell a login by.


def public_size(
    app: Handlers, kind: Recorded, data: bytes, frame: bytes, *, is_logged_in: bool
) -> int:
    """How many of the first bytes of `data` hold no secret."""
    try:
        if not _may_be_secret(app, kind, data, frame, is_logged_in):
            return len(data)
    except Exception:  # The app's function may expect a whole, valid frame.
        return 0
    has_start = kind != Recorded.FRAGMENT
    public = app.public_start.match(data) if app.public_start and has_start else None
    return public.end() if public else 0


def is_stray_secret(apps: Iterable[Handlers], data: bytes) -> bool:
    """Whether first bytes that chose no app could be the secret login of one of these."""
    secrets = [app.login_is_secret for app in apps if app.login_is_secret]
    try:
        return any(not callable(secret) or secret(data) for secret in secrets)
    except Exception:
        return True


def _may_be_secret(
    app: Handlers, kind: Recorded, data: bytes, frame: bytes, is_logged_in: bool
) -> bool:
    secret = app.login_is_secret
    if not secret or kind == Recorded.RECEIVED:
        return False
    if kind == Recorded.LOGIN_FRAME and not data.strip(b"\r\n"):  # A replay needs it as it is.
        return False
    if not callable(secret):
        return kind == Recorded.LOGIN_FRAME or (kind != Recorded.WHOLE_FRAME and not is_logged_in)
    if kind == Recorded.WHOLE_FRAME:
        return secret(frame)
    if kind == Recorded.FRAGMENT or app.authenticates:
        return True
    # This app checks no secret, so garbage may show. A device may still send a password.
    return _holds_secret(secret, data)


def _holds_secret(secret: Callable[[bytes], bool], data: bytes) -> bool:
    return len(data) > LONGEST_SEARCHED_BYTES or any(
        secret(data[start : start + WINDOW_BYTES]) for start in range(len(data))
    )
