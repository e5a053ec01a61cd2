"""Every test in this folder runs under each paradigm, over plain TCP and over TLS.

It runs once more through a strategy's ready set, which the default strategy does not use.
"""

import pytest

from support.harness import PARADIGMS


@pytest.fixture(params=PARADIGMS)
def paradigm(request):
    return request.param


@pytest.fixture(params=["tcp", "tls"])
def transport(request):
    return request.param


@pytest.fixture(params=["round-robin", "fair"])
def turn_order(request):
    return request.param


@pytest.fixture
def server_settings(paradigm, transport, turn_order, tls_settings):
    tls = tls_settings if transport == "tls" else {}
    return {"paradigm": paradigm, "strategy": turn_order, **tls}


def pytest_collection_modifyitems(items):
    """One paradigm and transport are enough for the strategy, and all would double the time."""

    def is_wanted(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        way = chosen.get("paradigm"), chosen.get("transport")
        return chosen.get("turn_order") != "fair" or way == ("thread-pool", "tcp")

    items[:] = filter(is_wanted, items)
