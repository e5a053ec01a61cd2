"""bucketwheel forward: see how far each target has got, and rewind, rename or drop one.

It works on the files in the data folder. A running server follows a change within a moment.
"""

import io
import json as jsonlib
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from bucketwheel.clients.flag_types import Switch
from bucketwheel.clients.text import counted, duration, printable
from bucketwheel.server.cli.figures import print_table
from bucketwheel.server.cli.readings import moment
from bucketwheel.server.cli.sources import (
    given_settings,
    readings_folder,
    setting_flags,
    short_errors,
)
from bucketwheel.server.errors import StartupError
from bucketwheel.server.readings.forwarding.positions import DATABASE_FILE, SavedTarget
from bucketwheel.server.readings.forwarding.state import ForwardingState
from bucketwheel.server.setting_kinds import TARGETS, parse_target
from bucketwheel.server.urls import ServiceUrl

HEADINGS = ("TARGET", "POSITION", "BACKLOG", "LAG", "SET ASIDE", "STATE")
NUMBERS = {"POSITION", "BACKLOG", "LAG", "SET ASIDE"}
SET_ASIDE_SHOWN = 10

Config = Annotated[
    Path | None,
    Parameter(metavar="FILE.toml", help="The server's config file, to take the data folder from."),
]
TargetName = Annotated[
    str, Parameter(metavar="TARGET", help="As --forward or `bucketwheel forward` names it.")
]
folder_flags = setting_flags(["data_dir", "node_name"])


def _example(arguments: str) -> str:
    return f"Example: `bucketwheel forward {arguments}`"


forward = App(
    name="forward",
    help="Show how far each target of --forward has got, and rewind, rename or drop one.",
    help_epilogue=_example("--json"),
)


@forward.default
@folder_flags
def show(*, json: Switch = False, config: Config = None, **flags: str) -> None:
    """Show each target's position, lag, last error and set-aside readings.

    Parameters
    ----------
    json
        Print one JSON array, with an object for each target.
    """
    with _opened(flags, config) as state:
        figures = state.figures()
        if json:
            print(jsonlib.dumps(figures, indent=2))
        elif not figures:
            print("No target is saved. Name one with: serve --forward URL", file=sys.stderr)
        else:
            print_table(HEADINGS, map(_row, figures), NUMBERS)
            for target in figures:
                if details := [f"  {printable(line)}" for line in _details(target, state)]:
                    print("", printable(target["target"]), *details, sep="\n")


def _row(target: Mapping[str, Any]) -> tuple[str, ...]:
    return (
        target["target"],
        str(target["position"]),
        f"{target['backlog']:,}",
        duration(target["lag"]) if target["backlog"] else "-",
        f"{target['set_aside']:,}",
        "failing" if target["error"] else "behind" if target["backlog"] else "up to date",
    )


def _details(target: Mapping[str, Any], state: ForwardingState) -> Iterator[str]:
    if target["last_error"] is not None:
        age = duration(max(time.time() - target["last_error_at"], 0))
        yield f"Last error, {age} ago: {target['last_error']}"
    for each in target["suspects"]:
        yield (
            f"Reading {each['id']} of {each['device']} keeps failing. "
            "`bucketwheel failed skip` sets it aside."
        )
    for kept in islice(state.positions.set_aside(target["target"]), SET_ASIDE_SHOWN):
        yield f"Set aside {kept.id} of {jsonlib.loads(kept.reading)['device']}: {kept.error}"
    if (more := target["set_aside"] - SET_ASIDE_SHOWN) > 0:
        yield f"And {more:,} more. `bucketwheel forward set-aside TARGET` prints them all."


@forward.command(help_epilogue=_example("set-aside https://example.com/readings"))
@folder_flags
def set_aside(target: TargetName, /, *, config: Config = None, **flags: str) -> None:
    """Print each reading that was set aside, with its error, as a line of JSON."""
    with _opened(flags, config) as state:
        for kept in state.positions.set_aside(_find(target, state).name):
            why = {"error": kept.error, "set_aside_at": kept.time}
            print(jsonlib.dumps(jsonlib.loads(kept.reading) | why))


@forward.command(help_epilogue=_example("rewind kafka://broker/readings --since 2h"))
@folder_flags
def rewind(
    target: TargetName,
    /,
    *,
    id: Annotated[int | None, Parameter(metavar="N")] = None,
    since: Annotated[str | None, Parameter(metavar="WHEN")] = None,
    start: Switch = False,
    config: Config = None,
    **flags: str,
) -> None:
    """Send a target its readings again, those that were set aside included.

    Parameters
    ----------
    id
        From the reading with this id on.
    since
        From the first that was received since then: 2h (ago), 2026-03-01 or 2026-03-01T09:30.
    start
        From the oldest that is stored.
    """
    with _opened(flags, config) as state:
        if (id is not None) + (since is not None) + start != 1:
            raise StartupError("Say how far, with one of --id N, --since WHEN and --start.")
        if id is not None and id < 1:
            raise StartupError(f"--id must be 1 or more, not {id}.")
        saved = _find(target, state)
        first: int | None = id or 1
        if since is not None:
            first = state.first_id_since(moment(since, "--since", time.time()))
        if first is None:
            raise StartupError(f"No stored reading was received since {since}. Nothing changed.")
        if first > saved.position + 1:
            raise StartupError(
                f"{saved.name} is at {saved.position}, so going to {first} would skip readings. "
                "To give those up, drop it."
            )
        state.positions.rewind(saved.name, first - 1)
        waiting = counted(state.backlog(saved._replace(position=first - 1))[0], "reading")
        print(printable(f"Rewound {saved.name} to {first - 1}, with {waiting} to send."))


@forward.command(help_epilogue=_example("rename mqtt://old-host/up mqtt://new-host/up"))
@folder_flags
def rename(old: str, new: str, /, *, config: Config = None, **flags: str) -> None:
    """Give a target another URL, and keep its position and its set-aside readings.

    Stop the server first, and then start it with the new URL in --forward.

    Parameters
    ----------
    old
        As --forward or `bucketwheel forward` names it.
    new
        As --forward will name it.
    """
    with _opened(flags, config) as state:
        saved = _find(old, state)
        try:
            name = str(parse_target(new))
        except ValueError:
            raise StartupError(f"NEW must be {TARGETS.expected}.") from None
        state.positions.rename(saved.name, name)
        waiting = counted(state.backlog(saved)[0], "reading")
        said = f"Renamed {saved.name} to {name}, with {waiting} to send."
        print(printable(f"{said} Change it in --forward too, and start the server again."))


@forward.command(help_epilogue=_example("drop mqtt://broker/old"))
@folder_flags
def drop(
    target: TargetName, /, *, set_aside: Switch = False, config: Config = None, **flags: str
) -> None:
    """Forget a target, with the readings that it has yet to get. They stay in the store.

    Parameters
    ----------
    set_aside
        Forget only its set-aside readings, and go on forwarding.
    """
    with _opened(flags, config) as state:
        saved = _find(target, state)
        if set_aside:
            state.positions.drop_set_aside(saved.name)
            said = f"Dropped {counted(saved.set_aside, 'set-aside reading')} of {saved.name}."
        else:
            unsent = counted(state.backlog(saved)[0] + saved.set_aside, "reading")
            state.positions.drop(saved.name)
            said = (
                f"Dropped {saved.name}, which had yet to get {unsent}. "
                "Take it out of --forward too, or the next start adds it as a new target."
            )
        print(printable(said))


@contextmanager
def _opened(flags: Mapping[str, str], config: Path | None) -> Iterator[ForwardingState]:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`, as cat does.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with short_errors():
        folder = readings_folder(given_settings(flags, config))
        if not (folder / DATABASE_FILE).exists():
            raise StartupError(
                f"Nothing has been forwarded from {folder}. Run bucketwheel serve --forward URL "
                "first, or name its folder with --data-dir."
            )
        with closing(ForwardingState(folder)) as state:
            yield state


def _find(typed: str, state: ForwardingState) -> SavedTarget:
    """What was typed is never shown, since it may have a password."""
    targets, name = state.positions.targets(), typed.strip()
    with suppress(ValueError):
        name = str(ServiceUrl(name))
    if name not in targets:
        saved = printable(", ".join(targets)) or "none"
        raise StartupError(f"No saved target has that name. These are saved: {saved}")
    return targets[name]
