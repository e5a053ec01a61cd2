"""Read the file that `job submit --ids` names. One that is no list of ids raises AdminError.

The server accepts ids that it does not know, so a spreadsheet's rows would pass for devices, and
the job would wait for them until it expired.
"""

import re
from collections.abc import Callable
from pathlib import Path

from bucketwheel.clients.admin import AdminError

QUOTED = re.compile(r'"((?:[^"]|"")*)"')  # A row of one cell, as CSV writes it.
SEPARATOR = re.compile(r"[,;|\t]")
HEADER = re.compile(
    r"(?:(?:device|meter)[ _-]?)?(?:id|name|imei|serial(?:[ _-]?number)?)s?|devices?", re.IGNORECASE
)


def read_ids(path: Path, first_unknown: Callable[[list[str]], str | None]) -> list[str]:
    """A line that looks like a CSV's row or header is refused, unless the server knows that id."""
    ids: list[str] = []
    doubts: dict[str, str] = {}  # By id: what is wrong if the server does not know it.
    for number, line in enumerate(_lines(path), 1):
        quoted = QUOTED.fullmatch(line)
        if not (id := quoted[1].replace('""', '"').strip() if quoted else line):
            continue
        where = f"Line {number} of {path}"
        if not id.replace("\t", "").isprintable():
            raise AdminError(
                f"{where} is not one id: {id!r:.80}. Save it as UTF-8 text, with one id to a line."
            )
        if not quoted and (separator := SEPARATOR.search(id)):
            doubts.setdefault(
                id,
                f"{where} looks like CSV, with columns split by {separator[0]!r}: {id!r:.80}. "
                "Keep only the column of ids, with no header. If that is one id, put it in "
                "double quotes.",
            )
        elif not ids and HEADER.fullmatch(id):
            doubts[id] = (
                f"{where} looks like a CSV's header: {id!r}. Remove it. If it is an id, move it "
                "below another."
            )
        ids.append(id)
    if doubts and (unknown := first_unknown(list(doubts))):
        raise AdminError(doubts[unknown])
    return ids


def _lines(path: Path) -> list[str]:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise AdminError(f"Cannot read the ids in {path}: {error.strerror}.") from None
    except UnicodeError:
        raise AdminError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return [line.strip() for line in text.split("\n")]
