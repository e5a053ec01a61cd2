"""What HL7 v2 and ASTM E1394 write alike: text, escapes, times and results. No I/O."""

import re
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import Any

from bucketwheel.server import StartupError

MARK = rb"[!-/:-@\[-`{-~]"  # ASCII's punctuation.

# Each result repeats its patient and specimen, so a longer id would make `data` quadratic in size.
MAX_ID_CHARACTERS = 250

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


class Marks:
    """The characters that split a message, which its header declares."""

    def __init__(self, field: str, component: str, repeat: str, escape: str, sub: str = "") -> None:
        self.field, self.component, self.repeat, self.escape = field, component, repeat, escape
        self._escaped = {"F": field, "S": component, "R": repeat, "E": escape, ".br": "\n"}
        if sub:
            self._escaped["T"] = sub
        self._sequence = re.compile("{0}([^{0}]*){0}".format(re.escape(escape)))

    def text(self, field: str) -> str:
        """With the escapes of marks and line breaks undone. Other escapes stay as they are."""
        if self.escape not in field:
            return field
        return self._sequence.sub(lambda found: self._escaped.get(found[1], found[0]), field)

    def first(self, field: str) -> str:
        """The first component of the first repeat, still escaped."""
        return field.partition(self.component)[0].partition(self.repeat)[0]

    def id(self, field: str) -> str:
        return self.first(field)[:MAX_ID_CHARACTERS]

    def result(self, fields: dict[str, str], time: float | None) -> dict[str, Any]:
        """One entry of data["results"], without the fields that are empty."""
        escape = self.escape
        result: dict[str, Any] = {
            name: self.text(field) if escape in field else field
            for name, field in fields.items()
            if field
        }
        if time is not None:
            result["time"] = time
        return result


marks_of = lru_cache(maxsize=64)(Marks)
