"""Every test in this folder runs under each paradigm, over plain TCP and over TLS.

It runs once more through a strategy's ready set, which the default strategy does not use, and once
more on a node of a cluster, which claims each device.
"""

from functools import partial

import pytest

from bucketwheel.server.cluster.records import Role
from bucketwheel.server.cluster_wiring import ClusterWiring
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
        yield {"wiring": partial(ClusterWiring, role=Role("node", store.connect, "node"))}


@pytest.fixture
def server_settings(paradigm, transport, variant, tls_settings):
    tls = tls_settings if transport == "tls" else {}
    return {"paradigm": paradigm, **variant, **tls}


@pytest.hookimpl(tryfirst=True)  # Before -m picks by the marks.
def pytest_collection_modifyitems(items):
    """One paradigm and transport are enough for a variant, and all would triple the time."""
    wanted = []
    for item in items:
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        variant, way = chosen.get("variant"), (chosen.get("paradigm"), chosen.get("transport"))
        if variant in ("fair", "node") and way != ("thread-pool", "tcp"):
            continue
        if variant == "node" and item.get_closest_marker("lone_server"):
            continue
        if variant and way[0] != "thread-pool" and way[1] == "tls":
            item.add_marker(pytest.mark.slow)
        wanted.append(item)
    items[:] = wanted
