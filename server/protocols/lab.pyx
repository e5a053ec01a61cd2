"""What HL7 v2 and ASTM E1394 write alike: text and times. No I/O."""

import re
from datetime import datetime
from functools import lru_cache

from bucketwheel.server import StartupError

# YYYYMMDD[HH[MM[SS[.SSSS]]]][+ZZZZ], in the years that every store takes.
TIME = re.compile(r"([12]\d{7})((?:\d\d){0,2}|\d{6}(?:\.\d+)?)([+-]\d{4})?", re.ASCII)


def checked_charset(name):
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


cpdef tuple decoded(bytes raw, str charset):
    """The text, and its encoding: senders that name none mean UTF-8 or Latin-1.

    NUL becomes U+FFFD, since PostgreSQL refuses it.
    """
    cdef str text
    if charset == "utf-8":  # Cython calls the decoder directly if its name is a constant.
        text = raw.decode("utf-8", "replace")
    elif charset is not None:
        text = raw.decode(charset, "replace")
    else:
        try:
            text, charset = raw.decode("utf-8"), "utf-8"
        except UnicodeDecodeError:
            text, charset = raw.decode("latin-1"), "latin-1"
    return text.replace("\0", "\ufffd"), charset


cpdef object seconds(str text, zone):
    """Unix seconds, or None for what is no time. A `zone` of None is this host's."""
    return parsed_seconds(text, zone) if 8 <= len(text) <= 32 else None


@lru_cache(maxsize=1024)  # A message's results mostly share one time.
def parsed_seconds(text, zone):
    if not (found := TIME.fullmatch(text)):
        return None
    day, clock, offset = found.groups("")
    try:
        moment = datetime.fromisoformat(f"{day}T{clock or '00'}{offset}")
    except ValueError:
        return None
    return (moment if offset or zone is None else moment.replace(tzinfo=zone)).timestamp()
