"""bucketwheel readings and token: the commands that belong to the collector."""

import base64
import io
import json as jsonlib
import signal
import sys
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from bucketwheel.clients.flag_types import Switch
from bucketwheel.clients.tokens import device_token, read_secret
from bucketwheel.server.cli.sources import (
    given_settings,
    load_settings,
    readings_folder,
    setting_flags,
    short_errors,
)
from bucketwheel.server.collector import DATABASE_FILE
from bucketwheel.server.collector.admission import ID_RULE, is_device_id
from bucketwheel.server.collector.database import Reading, ReadingsReader
from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import printable

POLL_SECONDS = 0.1


@setting_flags(["data_dir", "node_name"])
def readings(
    id: str | None = None,
    /,
    *,
    follow: Annotated[bool, Parameter(alias="-f", negative=False)] = False,
    json: Switch = False,
    config: Annotated[Path | None, Parameter(metavar="FILE.toml")] = None,
    **flags: str,
) -> None:
    """Show what the collector has stored, oldest first. The server may be running.

    Parameters
    ----------
    id
        Show only this device's readings.
    follow
        Then keep showing new readings, until Ctrl-C.
    json
        Print one JSON object on each line.
    config
        The server's config file, to take the data folder from.
    """
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`, as cat does.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    render = _as_json if json else _as_text

    with short_errors():
        data_dir = readings_folder(given_settings(flags, config))
        with closing(ReadingsReader(data_dir / DATABASE_FILE, id)) as reader:
            found = False
            while True:
                for reading in reader.unread():
                    found = True
                    print(render(reading))
                if not follow:
                    break
                sys.stdout.flush()
                time.sleep(POLL_SECONDS)
    if not found:
        whose = "" if id is None else f" from {printable(id)}"
        print(f"No readings{whose} in {data_dir} yet.", file=sys.stderr)


def _as_text(reading: Reading) -> str:
    when = datetime.fromtimestamp(reading.received_at, UTC).isoformat(timespec="milliseconds")
    if isinstance(reading.payload, bytes):
        payload = reading.payload.decode("latin-1").encode("unicode_escape").decode()
    else:
        payload = printable(reading.payload.replace("\\", "\\\\"))
    return f"{when.removesuffix('+00:00')}Z  {printable(reading.device)}  {payload}"


def _as_json(reading: Reading) -> str:
    fields = reading._asdict()
    if isinstance(reading.payload, bytes):
        fields |= {"payload": None, "payload_base64": base64.b64encode(reading.payload).decode()}
    # Unlike msgspec, this escapes all but printable ASCII, so the C1 controls too.
    return jsonlib.dumps(fields)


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
