import contextlib

import pytest

from support.protocols import Gateway


@pytest.fixture
def gateway(tmp_path_factory):
    """gateway(app, transport="tcp", **settings) starts a server with a data folder of its own."""
    with contextlib.ExitStack() as running:

        def gateway(app, **settings):
            started = Gateway(app, tmp_path_factory.mktemp("data"), **settings)
            running.callback(started.close)
            return started

        yield gateway
