"""bucketwheel console: serve the web console on loopback."""

import socket
import sys
from contextlib import suppress
from typing import Annotated

from cyclopts import Parameter

from bucketwheel.clients.admin import AdminClient, AdminError, NoServer, Refused
from bucketwheel.clients.text import printable
from bucketwheel.server.cli.remote import NEARBY, Target, client_of, reaching
from bucketwheel.server.errors import SettingError, StartupError
from bucketwheel.server.extras import require


def console(
    *,
    port: Annotated[int, Parameter(metavar="N")] = 0,
    map_tiles: Annotated[str | None, Parameter(metavar="URL")] = None,
    target: Target = NEARBY,
) -> None:
    """Serve a web page on loopback that watches and steers a server, until Ctrl-C.

    Parameters
    ----------
    port
        The page's port; by default any that is free.
    map_tiles
        Draw tracks on these tiles, as in `https://tiles.example.com/{z}/{x}/{y}.png`. Their
        server then learns where your devices are.
    """

    def connect() -> AdminClient:
        try:
            return client_of(target)
        except StartupError as error:
            raise AdminError(str(error)) from None

    def announce(address: str) -> None:
        print(f"The console is at {address}", flush=True)

    with suppress(KeyboardInterrupt), reaching(target) as server:
        require("nicegui", "bucketwheel console")
        from bucketwheel.clients.console.guard import HOST, tiles_source

        try:
            if map_tiles is not None:
                tiles_source(map_tiles)
            listener = socket.create_server((HOST, port))
        except ValueError as error:
            raise SettingError(str(error)) from None
        except (OSError, OverflowError) as error:
            raise SettingError(f"Cannot listen on {HOST}:{port}: {error}.") from None
        try:
            server.capabilities()  # A wrong token or address ends the command now.
        except NoServer as error:
            print(f"{printable(str(error))} The console waits for one.", file=sys.stderr)
        except Refused as error:
            if error.status != 404:
                raise
            raise AdminError("That server is too old for the console. Upgrade it.") from None

        from bucketwheel.clients.console.app import serve

        serve(connect, listener, map_tiles, announce)
