"""What the tests that start another project's server have in common."""

import os
import socket
import sys

import pytest


def require_server(is_installed, message):
    """Skip the test where the server is missing, or with REQUIRE_SERVERS=1 fail it."""
    if not is_installed:
        if os.environ.get("REQUIRE_SERVERS") == "1":
            pytest.fail(f"{message}, and REQUIRE_SERVERS is set", pytrace=False)
        pytest.skip(message)


def reserve_port(cleanup):
    """On Linux it stays bound, so that nobody else is given it while the server is down."""
    holder = cleanup.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return port
