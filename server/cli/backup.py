"""bucketwheel backup: copy the data folder while it serves."""

import signal
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from bucketwheel.clients.text import printable
from bucketwheel.server.backup import back_up
from bucketwheel.server.cli.sources import (
    given_settings,
    readings_folder,
    setting_flags,
    short_errors,
)
from bucketwheel.server.storage import LOCK_FILE


@setting_flags(["data_dir", "node_name"])
def backup(
    file: Path,
    /,
    *,
    config: Annotated[Path | None, Parameter(metavar="FILE.toml")] = None,
    **flags: str,
) -> None:
    """Copy the data folder into a tar file. The server may be running.

    To restore it, unpack it into a new folder, and serve with that as --data-dir.

    Parameters
    ----------
    file
        The file to write. It is compressed if its name ends in .gz or .tgz.
    config
        The server's config file, to take the data folder from.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it removes its scratch.
    with short_errors():
        given = given_settings(flags, config)
        folder = readings_folder(given, marker=LOCK_FILE)
        names = back_up(folder, file.expanduser())
    print(f"Copied {folder} to {file}: {printable(', '.join(names)) or 'it has no data yet'}.")
    if given.get("store"):
        print(f"The readings in {given['store']} are not in it: use pg_dump.", file=sys.stderr)
