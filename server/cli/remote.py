"""How a command finds a running server, and how it ends when it cannot."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from bucketwheel.clients.admin import AdminClient, AdminError, NoServer
from bucketwheel.clients.admin_files import TOKEN_FILE, read_token
from bucketwheel.server.cli.sources import TOKEN_VARIABLE, load_settings
from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import printable

Switch = Annotated[bool, Parameter(negative=False)]


@Parameter(name="*", group="Finding the server")
@dataclass(frozen=True, kw_only=True)
class Target:
    data_dir: Annotated[str | None, Parameter(metavar="PATH")] = None
    """The server's data folder; by default the one that `serve` would use here."""

    config: Annotated[Path | None, Parameter(metavar="FILE.toml")] = None
    """The server's config file, to take the data folder from."""

    admin: Annotated[str | None, Parameter(metavar="URL")] = None
    """The server's admin port, as in `http://127.0.0.1:7451`."""

    token_file: Annotated[Path | None, Parameter(metavar="FILE")] = None
    """The token for `--admin`; by default `BUCKETWHEEL_ADMIN_TOKEN`, or the data folder's."""


NEARBY = Target()


@contextmanager
def reaching(target: Target) -> Iterator[AdminClient]:
    """Any failure to reach the server, or its refusal, ends the command with one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield _client(target)
        sys.stdout.flush()
    except NoServer as error:
        fix = "Start one with `bucketwheel serve`, or give --data-dir or --admin URL."
        if target.admin is not None:
            fix = "Was it started with --admin-port?"
        sys.exit(f"bucketwheel: {printable(str(error))} {fix}")
    except (AdminError, StartupError) as error:
        sys.exit(f"bucketwheel: {printable(str(error))}")
    except BrokenPipeError:  # As under `| head`. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _client(target: Target) -> AdminClient:
    flags = {} if target.data_dir is None else {"data_dir": target.data_dir}
    data_dir = load_settings(flags, target.config).data_dir
    assert data_dir is not None
    if target.admin is None:
        return AdminClient(data_dir)
    try:
        return AdminClient(url=target.admin, token=_token(target.token_file, data_dir))
    except ValueError as error:
        raise AdminError(str(error)) from None


def _token(token_file: Path | None, data_dir: Path) -> str:
    if token_file is None and (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        return token
    path = token_file.expanduser() if token_file else data_dir / TOKEN_FILE
    try:
        return read_token(path)
    except OSError as error:
        raise AdminError(
            f"Cannot read the admin token from {path}: {error.strerror}. "
            f"Give the server's --data-dir, a --token-file or {TOKEN_VARIABLE}."
        ) from None
