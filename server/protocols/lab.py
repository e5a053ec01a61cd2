"""What HL7 v2 and ASTM E1394 write alike: text and times. No I/O."""

import re
from datetime import datetime, tzinfo
from functools import lru_cache

from bucketwheel.server import StartupError

MARK = rb"[!-/:-@\[-`{-~]"  # ASCII's punctuation.

# YYYYMMDD[HH[MM[SS[.SSSS]]]][+ZZZZ], in the years that every store takes.
TIME = re.compile(r"([12]\d{7})((?:\d\d){0,2}|\d{6}(?:\.\d+)?)([+-]\d{4})?", re.ASCII)


def checked_charset(name: object) -> str | None:
    """For the option `charset`."""
    sample = rb"MSH|^~&+-\n"
    try:
        if name is None or (isinstance(name, str) and sample.decode(name) == sample.decode()):
            return name
    except (LookupError, ValueError):
        pass
    raise StartupError(
        f'charset must be an encoding that extends ASCII, such as "cp1252", not {name!r:.80}.'
    )


def decoded(raw: bytes, charset: str | None) -> tuple[str, str]:
    """The text and its encoding. Senders that name none mean UTF-8 or Latin-1."""
    if charset is not None:
        return raw.decode(charset, "replace"), charset
    try:
        return raw.decode(), "utf-8"
    except UnicodeDecodeError:
        return raw.decode("latin-1"), "latin-1"


def without_nul(text: str) -> str:
    """PostgreSQL refuses NUL."""
    return text.replace("\0", "\ufffd")


@lru_cache(maxsize=1024)  # A message's results mostly share one time.
def _seconds(text: str, zone: tzinfo | None) -> float | None:
    if not (found := TIME.fullmatch(text)):
        return None
    try:
        moment = datetime.fromisoformat(f"{found[1]}T{found[2] or '00'}{found[3] or ''}")
    except ValueError:
        return None
    return (moment if found[3] or zone is None else moment.replace(tzinfo=zone)).timestamp()


def seconds(text: str, zone: tzinfo | None) -> float | None:
    """Unix seconds, or None for what is no time. A `zone` of None is this host's."""
    return _seconds(text, zone) if 8 <= len(text) <= 32 else None
