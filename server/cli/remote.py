"""How a command finds a running server, and how it ends when it cannot."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from bucketwheel.clients.admin import AdminClient, AdminError, NoServer
from bucketwheel.clients.admin_files import TOKEN_FILE, read_token
from bucketwheel.clients.text import printable
from bucketwheel.server.cli.sources import TOKEN_VARIABLE, given_settings, server_folder
from bucketwheel.server.errors import StartupError


@Parameter(name="*", group="Finding the server")
@dataclass(frozen=True, kw_only=True)
class Target:
    data_dir: Annotated[str | None, Parameter(metavar="PATH")] = None
    """The server's data folder; by default that of any server that was started here."""

    node_name: Annotated[str | None, Parameter(metavar="NAME")] = None
    """Which of the nodes that were started here with `--etcd`."""

    config: Annotated[Path | None, Parameter(metavar="FILE.toml")] = None
    """The server's config file, to take the data folder from."""

    admin: Annotated[str | None, Parameter(metavar="URL")] = None
    """The server's admin port, as in `http://127.0.0.1:7451`."""

    token_file: Annotated[Path | None, Parameter(metavar="FILE")] = None
    """Any token for `--admin`; by default `BUCKETWHEEL_ADMIN_TOKEN`, or `admin.token`."""


NEARBY = Target()


@contextmanager
def reaching(target: Target) -> Iterator[AdminClient]:
    """Any failure to reach the server, or its refusal, ends the command with one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield client_of(target)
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


def assignments(
    words: Iterable[str], form: str, fold: Callable[[str], str] = str
) -> dict[str, str]:
    """Read NAME=VALUE arguments. `form` ends the error for one that is not so."""
    values: dict[str, str] = {}
    for word in words:
        typed, equals, value = word.partition("=")
        name = fold(typed.strip().replace("-", "_"))
        if not (name and equals):
            raise AdminError(f"Cannot read {word!r}. {form}")
        if name in values:
            raise AdminError(f"{name} is given twice. Remove one of them.")
        values[name] = value
    return values


def folder_of(target: Target) -> Path:
    return server_folder(_given(target))


def _given(target: Target) -> Mapping[str, Any]:
    flags = {"data_dir": target.data_dir, "node_name": target.node_name}
    return given_settings({k: text for k, text in flags.items() if text is not None}, target.config)


def client_of(target: Target) -> AdminClient:
    given = _given(target)
    if target.admin is None:
        return AdminClient(server_folder(given))
    try:
        return AdminClient(url=target.admin, token=_token(target.token_file, given))
    except ValueError as error:
        raise AdminError(str(error)) from None


def _token(token_file: Path | None, given: Mapping[str, Any]) -> str:
    if token_file is None and (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        return token
    path = token_file.expanduser() if token_file else server_folder(given) / TOKEN_FILE
    try:
        return read_token(path)
    except OSError as error:
        raise AdminError(
            f"Cannot read the admin token from {path}: {error.strerror}. "
            f"Give the server's --data-dir, a --token-file or {TOKEN_VARIABLE}."
        ) from None
