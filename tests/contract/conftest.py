"""Every test in this folder runs under each paradigm, over plain TCP and over TLS.

It runs once more through a strategy's ready set, which the default strategy does not use, and once
more on a node of a cluster, which claims each device.
"""

import pytest

from bucketwheel.server.cluster.role import Role
from support.cluster import SharedMemory
from support.harness import PARADIGMS


@pytest.fixture(params=PARADIGMS)
def paradigm(request):
    return request.param


@pytest.fixture(params=["tcp", "tls"])
def transport(request):
    return request.param


@pytest.fixture(params=["usual", "fair", pytest.param("node", marks=pytest.mark.slow)])
def variant(request):
    """Its settings."""
    if request.param != "node":
        yield {"strategy": "fair"} if request.param == "fair" else {}
        return
    with SharedMemory().running() as store:
        yield {"role": Role("node", store.connect, "node")}


@pytest.fixture
def server_settings(paradigm, transport, variant, tls_settings):
    tls = tls_settings if transport == "tls" else {}
    return {"paradigm": paradigm, **variant, **tls}


def pytest_collection_modifyitems(items):
    """One paradigm and transport are enough for a variant, and all would double the time."""

    def is_wanted(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        if chosen.get("variant") == "node" and item.get_closest_marker("lone_server"):
            return False
        way = chosen.get("paradigm"), chosen.get("transport")
        return chosen.get("variant", "usual") == "usual" or way == ("thread-pool", "tcp")

    items[:] = filter(is_wanted, items)
