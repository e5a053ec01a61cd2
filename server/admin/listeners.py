"""The admin API's listeners: a Unix socket for the owner, and a TCP port with tokens.

The caller holds the data folder's lock, so whatever is found in the folder is from a past server.
"""

import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from bucketwheel.clients.admin_files import (
    SOCKET_FILE,
    TOKEN_FILES,
    is_token,
    read_token,
    socket_address,
)
from bucketwheel.server.errors import StartupError
from bucketwheel.server.net.listeners import BindError, bind_all, format_address
from bucketwheel.server.settings import Settings

OWNER_ONLY = 0o600
TOKEN_BYTES = 32


@dataclass(frozen=True)
class AdminListener:
    listener: socket.socket
    # By the names of their files. A request must bear one. The Unix socket's mode stands for them.
    tokens: dict[str, str] | None = None
    url: str | None = None


@contextmanager
def open_admin_listeners(
    data_dir: Path, host: str, port: int | None
) -> Iterator[list[AdminListener]]:
    """The Unix socket, and then the port if there is one. Raises StartupError."""
    with ExitStack() as opened:
        admin_listeners = [AdminListener(opened.enter_context(_unix_socket(data_dir)))]
        if port is not None:
            tokens = _tokens(data_dir)
            listener = opened.enter_context(_tcp_socket(host, port))
            url = f"http://{format_address(*listener.getsockname()[:2])}"
            admin_listeners.append(AdminListener(listener, tokens, url))
        yield admin_listeners


@contextmanager
def open_health_port(settings: Settings) -> Iterator[list[socket.socket]]:
    """A socket for each of its addresses, and none without a health_port. Raises StartupError.

    It follows --host, since a kubelet or a load balancer probes the address that devices use.
    """
    with ExitStack() as opened:
        port, host = settings.health_port, settings.health_host or settings.host
        try:
            sockets = [] if port is None else [*map(opened.enter_context, bind_all(host, port))]
        except BindError as error:
            raise StartupError(
                f"Cannot listen on {error.address} for health checks: {error.cause}. "
                "Check --health-port and --health-host."
            ) from None
        yield sockets


def url_of(sockets: Sequence[socket.socket]) -> str | None:
    return f"http://{format_address(*sockets[0].getsockname()[:2])}" if sockets else None


@contextmanager
def _unix_socket(data_dir: Path) -> Iterator[socket.socket]:
    path = data_dir.absolute() / SOCKET_FILE  # The app may change the current folder.
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path.unlink(missing_ok=True)
            # Linux makes the file with the socket's mode. Elsewhere it is the chmod that counts,
            # and nobody can connect before it, since the socket does not listen yet.
            with suppress(OSError):
                os.fchmod(listener.fileno(), OWNER_ONLY)
            with socket_address(data_dir) as address:
                listener.bind(address)
            path.chmod(OWNER_ONLY)
        except OSError as error:
            raise StartupError(
                f"Cannot make the admin socket {path}: {error.strerror}. "
                "Choose a folder on a local disk with --data-dir."
            ) from None
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _tcp_socket(host: str, port: int) -> socket.socket:
    try:
        return next(bind_all(host, port))
    except BindError as error:
        raise StartupError(
            f"Cannot listen on {error.address} for the admin API: {error.cause}. "
            "Check --admin-port and --admin-host."
        ) from None


def _tokens(data_dir: Path) -> dict[str, str]:
    tokens = {name: _token(data_dir / name) for name in TOKEN_FILES}
    for smaller, larger in combinations(TOKEN_FILES, 2):
        if tokens[smaller] == tokens[larger]:
            raise StartupError(
                f"{data_dir / smaller} holds the same token as {larger}, which has more rights. "
                "Delete it to get a new token."
            )
    return tokens


def _token(path: Path) -> str:
    """It is kept from one start to the next, so that a scraper goes on working."""
    try:
        path.touch(OWNER_ONLY)
        path.chmod(OWNER_ONLY)  # It may be one that the operator wrote.
        if not (token := read_token(path)):
            token = secrets.token_urlsafe(TOKEN_BYTES)
            path.write_text(f"{token}\n")
    except OSError as error:
        raise StartupError(f"Cannot keep a token in {path}: {error.strerror}.") from None
    if not is_token(token):
        raise StartupError(
            f"{path} must hold one word of printable ASCII. Delete it to get a new token."
        )
    return token
