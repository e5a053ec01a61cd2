"""bucketwheel readings, and the collector's bucketwheel token."""

import io
import re
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from bucketwheel.clients.flag_types import Switch
from bucketwheel.clients.text import printable
from bucketwheel.clients.tokens import device_token, read_secret
from bucketwheel.clients.units import MINUTES_OR_MONTHS, SECONDS_IN_AGE, quantity
from bucketwheel.server.cli.sources import (
    given_settings,
    load_settings,
    readings_folder,
    setting_flags,
    short_errors,
)
from bucketwheel.server.collector.admission import ID_RULE, is_device_id
from bucketwheel.server.errors import StartupError, without_password
from bucketwheel.server.extras import require_psycopg
from bucketwheel.server.readings.formats import csv_lines, geojson_lines, json_lines, text_lines
from bucketwheel.server.readings.reading import Reading
from bucketwheel.server.readings.rows import TIMES
from bucketwheel.server.readings.search import Search, Selection, SqliteSearch
from bucketwheel.server.readings.sqlite_store import DATABASE_FILE
from bucketwheel.server.setting_kinds import whole_number

POLL_SECONDS = 0.1
DAY_SECONDS = 86_400
DAYS_AGO = {"today": 0, "yesterday": 1}


@setting_flags(["data_dir", "node_name", "store"])
def readings(
    glob: str | None = None,
    /,
    *,
    since: Annotated[str | None, Parameter(metavar="WHEN")] = None,
    until: Annotated[str | None, Parameter(metavar="WHEN")] = None,
    last: Annotated[str | None, Parameter(metavar="N")] = None,
    kind: str | None = None,
    follow: Annotated[bool, Parameter(alias="-f", negative=False)] = False,
    json: Switch = False,
    csv: Switch = False,
    geojson: Switch = False,
    config: Annotated[Path | None, Parameter(metavar="FILE.toml")] = None,
    **flags: str,
) -> None:
    """Show the stored readings, oldest first. The server may be running.

    Parameters
    ----------
    glob
        Only the device with this id or, if there is none, those that match it as a glob.
    since
        Only those received from then on: 2h (ago), 2026-03-01 or 2026-03-01T09:30, in UTC.
    until
        Only those received before then. A date includes its day.
    last
        Only the last so many of all that match.
    kind
        Only those of this kind, such as position or alarm.
    follow
        Then keep showing new readings, until Ctrl-C.
    json
        Print one JSON object on each line.
    csv
        Print CSV for a spreadsheet.
    geojson
        Print those that have a position, as GeoJSON.
    config
        The server's config file, to take the data folder or the store from.
    """
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`, as cat does.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            encoding="utf-8" if csv else None, errors="backslashreplace", write_through=False
        )
    lines = json_lines if json else csv_lines if csv else geojson_lines if geojson else text_lines
    has_found = False

    def found(search: Search, last: int | None) -> Iterator[Reading]:
        nonlocal has_found
        while True:
            for reading in search.unread(last):
                has_found = True
                yield reading
            if not follow:
                return
            last = None
            sys.stdout.flush()
            time.sleep(POLL_SECONDS)

    with short_errors():
        if json + csv + geojson > 1:
            raise StartupError("Give only one of --json, --csv and --geojson.")
        if geojson and follow:
            raise StartupError("--geojson prints one document, so it cannot --follow. Use --json.")
        count = None if last is None else _count(last)
        selection = _selection(glob, since, until, kind, needs_position=geojson)
        given = given_settings(flags, config)
        if "data_dir" in flags and "store" not in flags:  # A flag outranks the file's store.
            given.pop("store", None)
        search, where = _open(given, selection, follow)
        with closing(search):
            write = sys.stdout.write  # Quicker than print().
            for line in lines(found(search, count)):
                write(f"{line}\n")
    if not has_found and count != 0:
        whose = "" if glob is None else f" from {printable(glob)}"
        ending = "yet" if selection == Selection(glob) else "match"
        print(f"No readings{whose} in {where} {ending}.", file=sys.stderr)


def _open(given: Mapping[str, Any], selection: Selection, follow: bool) -> tuple[Search, object]:
    if (url := given.get("store")) is None:
        folder = readings_folder(given)
        return SqliteSearch(folder / DATABASE_FILE, selection, shares_gil=False), folder
    require_psycopg("--store")
    from bucketwheel.server.readings.postgres_search import PostgresSearch

    return PostgresSearch(url, selection, follows=follow), url


def _count(typed: str) -> int:
    kind = whole_number(0)
    with suppress(ValueError):
        if isinstance(count := kind.parse(typed), int):
            return count
    raise StartupError(f"--last must be {kind.expected}, not {typed!r}.")


def _selection(
    glob: str | None, since: str | None, until: str | None, kind: str | None, needs_position: bool
) -> Selection:
    if glob and re.match("postgres(ql)?://", glob):
        raise StartupError(f"Put --store before {without_password(glob)}.")
    if re.search(r"[\ud800-\udfff]", f"{glob}{kind}"):
        raise StartupError("An id or a kind must be UTF-8, as every stored one is.")
    now = time.time()
    first = None if since is None else moment(since, "--since", now)
    end = None if until is None else moment(until, "--until", now, is_end=True)
    if first is not None and end is not None and first >= end:
        raise StartupError(f"--since {since} is not before --until {until}. Swap them.")
    return Selection(glob, first, end, kind, needs_position)


def moment(typed: str, flag: str, now: float, *, is_end: bool = False) -> float:
    """In Unix seconds. A whole day stands for its start or, if `is_end`, for its end."""
    if re.search(r"[\d.] *M\s*(?i:ago)?\s*\Z", typed):
        raise StartupError(f"The M in {flag} {typed!r} is ambiguous. Write {MINUTES_OR_MONTHS}.")
    with suppress(ValueError, OverflowError):
        if TIMES[0] <= (seconds := _moment(typed.strip().lower(), now, is_end)) <= TIMES[1]:
            return seconds
    raise StartupError(
        f"{flag} must be a time ago such as 2h or 7d, a date such as 2026-03-01, or a time such as "
        f"2026-03-01T09:30 (UTC) or 2026-03-01T09:30+02:00, not {typed!r}."
    )


def _moment(text: str, now: float, is_end: bool) -> float:
    if text == "now":
        return now
    if text in DAYS_AGO:
        return (now // DAY_SECONDS - DAYS_AGO[text] + is_end) * DAY_SECONDS
    if re.fullmatch(r"\d{9,10}(\.\d*)?", text):  # As --json prints it.
        return float(text)
    with suppress(ValueError):
        return ((date.fromisoformat(text) - date(1970, 1, 1)).days + is_end) * DAY_SECONDS
    with suppress(ValueError):
        when = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
        return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
    text = text.removesuffix("ago").strip().removeprefix("-")
    if not text[-1:].isalpha():  # A number alone has no obvious unit.
        raise ValueError(text)
    return now - float(quantity(text, SECONDS_IN_AGE))


@setting_flags(["device_secret_file"])
def token(
    id: str,
    /,
    *,
    config: Annotated[Path | None, Parameter(metavar="FILE.toml")] = None,
    **flags: str,
) -> None:
    """Print a device's token for the collector.

    Parameters
    ----------
    id
        The device's id, exactly as it gives it in HELLO.
    config
        The server's TOML file of settings.
    """
    with short_errors():
        secret_file = load_settings(flags, config).device_secret_file
        if secret_file is None:
            raise StartupError("Give --device-secret-file, the same file as the collector's.")
        if not is_device_id(id):
            raise StartupError(f"The collector would refuse {id!r}: {ID_RULE}.")
        try:
            print(device_token(read_secret(secret_file), id))
        except ValueError as error:
            raise StartupError(str(error)) from None
