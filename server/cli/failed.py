"""bucketwheel failed: list the frames that failed, run them again, or drop them."""

import base64
import json as jsonlib
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import Annotated

from cyclopts import App, Parameter

from bucketwheel.clients.admin import Json, NoServer
from bucketwheel.clients.flag_types import Switch
from bucketwheel.clients.text import counted, local_time
from bucketwheel.server.cli.figures import print_table
from bucketwheel.server.cli.remote import NEARBY, Target, folder_of, reaching
from bucketwheel.server.logs import excerpt
from bucketwheel.server.sinks.failed import FailedStore, FrameFilter

HEADINGS = ("ID", "TIME", "APP", "DEVICE", "FRAME", "ERROR")
ROWS_A_TABLE = 10_000

Ids = Annotated[int, Parameter(metavar="ID")]
DeviceId = Annotated[str | None, Parameter(metavar="ID", help="Only this device's frames.")]

failed = App(
    name="failed",
    help="List the frames that failed, run them again, or drop them.",
    help_epilogue="Example: `bucketwheel failed --device meter-1`",
)


@failed.default
def list_frames(
    *ids: Ids, device: DeviceId = None, json: Switch = False, target: Target = NEARBY
) -> None:
    """List the frames that failed, oldest first. The server need not be running.

    Parameters
    ----------
    ids
        Only the frames with these ids.
    json
        Print a JSON array, with each frame whole.
    """
    with reaching(target) as server:
        try:
            frames = server.failed_frames(device=device, ids=ids)
            _print(chain(list(islice(frames, 1)), frames), json)
        except NoServer as error:
            with _store_of_stopped_server(target, error) as store:
                _print(_read(store, FrameFilter(device, ids)), json)


@failed.command(help_epilogue="Example: `bucketwheel failed retry --device meter-1`")
def retry(*ids: Ids, device: DeviceId = None, target: Target = NEARBY) -> None:
    """Run failed frames again, oldest first: all of this app's, or those with these ids."""
    with reaching(target) as server:
        counts = server.retry_failed(device=device, ids=ids)
        print(f"{counted(counts['handled'], 'frame')} handled, {counts['failed']:,} failed again.")
        if missing := ids and len(set(ids)) - sum(counts.values()):
            sys.exit(f"bucketwheel: {missing:,} of those ids are not among the failed frames.")
    if counts["failed"]:
        sys.exit(1)


@failed.command(help_epilogue="Example: `bucketwheel failed drop 7 8`")
def drop(*ids: Ids, device: DeviceId = None, target: Target = NEARBY) -> None:
    """Delete failed frames: all, or those with these ids. The server need not be running."""
    with reaching(target) as server:
        try:
            dropped = server.drop_failed(device=device, ids=ids)
        except NoServer as error:
            with _store_of_stopped_server(target, error) as store:
                dropped = store.drop(FrameFilter(device, ids))
        print(f"Dropped {counted(dropped, 'frame')}.")


@failed.command(help_epilogue="Example: `bucketwheel failed skip`")
def skip(*, target: Target = NEARBY) -> None:
    """Set aside the frames that `status` names as failing alone in a sink."""
    with reaching(target) as server:
        print(f"Setting aside {counted(server.skip_suspects(), 'frame')}.")


@contextmanager
def _store_of_stopped_server(target: Target, no_server: NoServer) -> Iterator[FailedStore]:
    if target.admin is not None or not (folder := folder_of(target)).is_dir():
        raise no_server
    with closing(FailedStore(folder)) as store:
        yield store


def _read(store: FailedStore, chosen: FrameFilter) -> Iterator[Json]:
    after = 0
    while page := store.page(chosen, after):
        yield from (each.describe() for each in page)
        after = page[-1].id


def _print(frames: Iterator[Json], as_json: bool) -> None:
    if as_json:
        print("[", end="")
        for number, frame in enumerate(frames):
            print(", " * bool(number) + jsonlib.dumps(frame), end="")
        print("]")
        return
    rows, is_empty = map(_row, frames), True
    while some := list(islice(rows, ROWS_A_TABLE)):
        print_table(HEADINGS, some, {"ID"})
        is_empty = False
    if is_empty:
        print("There are no failed frames.", file=sys.stderr)


def _row(frame: Json) -> tuple[str, ...]:
    text = frame["frame"]
    data = base64.b64decode(frame["frame_base64"]) if text is None else text.encode()
    shown = excerpt(data, 40).removeprefix("b")
    return (
        str(frame["id"]),
        local_time(frame["time"]),
        frame["app"],
        frame["device"],
        shown,
        frame["error"],
    )
