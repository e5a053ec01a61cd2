"""bucketwheel set: change how a running server schedules."""

import sys
from typing import Annotated, Any

from cyclopts import Parameter

from bucketwheel.server.cli.figures import counted
from bucketwheel.server.cli.remote import NEARBY, Target, reaching
from bucketwheel.server.cli.sources import setting_flags
from bucketwheel.server.errors import SettingError
from bucketwheel.server.logs import printable
from bucketwheel.server.settings import CHANGEABLE

FORM = f"Give NAME=VALUE, as in threads=32. The names are {', '.join(CHANGEABLE)}."


@setting_flags(CHANGEABLE)
def set(
    *changes: Annotated[str, Parameter(metavar="NAME=VALUE")], target: Target = NEARBY, **flags: str
) -> None:
    """Change a running server, without dropping a connection. The config file is left alone.

    Parameters
    ----------
    changes
        `threads=32` is the same as `--threads 32`.
        The value `default` puts one back to its default.
    """
    with reaching(target) as server:
        settings = _parse((*changes, *map("=".join, flags.items())))
        try:
            now = server.change(**settings)
        except KeyboardInterrupt:
            print("The server goes on with the change. See `bucketwheel status`.", file=sys.stderr)
            raise
        threads = counted(now["threads"], "thread")
        text = f"Now {now['paradigm']} with {now['strategy']}, on up to {threads}"
        if workers := now.get("workers"):
            text += f" in each of {counted(len(workers), 'worker')}"
        for name in settings:
            if name not in ("paradigm", "strategy", "threads"):
                text += f", {name}={now[name]}"
        print(f"{printable(text)}.")


def _parse(changes: tuple[str, ...]) -> dict[str, Any]:
    if not changes:
        raise SettingError(f"There is nothing to set. {FORM}")
    settings: dict[str, str | None] = {}
    for change in changes:
        typed, equals, value = change.partition("=")
        name = typed.strip().lower().replace("-", "_")
        if not (name and equals):
            raise SettingError(f"Cannot read {change!r}. {FORM}")
        if name in settings:
            raise SettingError(f"{name} is given twice. Remove one of them.")
        settings[name] = None if value.strip().lower() == "default" else value
    return settings
