"""What the tests that start another project's server have in common."""

import os

import pytest

from bucketwheel.loadtest.benchmarks.postgres import reserve_port

__all__ = ["require_server", "reserve_port"]


def require_server(is_installed, message):
    """Skip the test where the server is missing, or with REQUIRE_SERVERS=1 fail it."""
    if not is_installed:
        if os.environ.get("REQUIRE_SERVERS") == "1":
            pytest.fail(f"{message}, and REQUIRE_SERVERS is set", pytrace=False)
        pytest.skip(message)
