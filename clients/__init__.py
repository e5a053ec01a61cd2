"""The device's end of a connection: a blocking client, a trio client and a simulated fleet.

trio is imported only when TrioClient is asked for, since it cannot load in a process that locust
has patched.
"""

from typing import TYPE_CHECKING

from bucketwheel.clients.blocking import BlockingClient
from bucketwheel.clients.commands import Commands
from bucketwheel.clients.errors import (
    ClientError,
    ConnectFailed,
    ConnectionLost,
    LoginRejected,
    ReplyTimeout,
)
from bucketwheel.clients.options import Backoff, Login
from bucketwheel.clients.tokens import device_token, read_secret

__all__ = [
    "Backoff",
    "BlockingClient",
    "ClientError",
    "Commands",
    "ConnectFailed",
    "ConnectionLost",
    "Login",
    "LoginRejected",
    "ReplyTimeout",
    "TrioClient",
    "device_token",
    "read_secret",
]

if TYPE_CHECKING:
    from bucketwheel.clients.trio_client import TrioClient
else:

    def __getattr__(name):
        if name != "TrioClient":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from bucketwheel.clients.trio_client import TrioClient

        return TrioClient
