"""Every test in this folder runs under each paradigm, over plain TCP and over TLS."""

import pytest

from support.harness import PARADIGMS


@pytest.fixture(params=PARADIGMS)
def paradigm(request):
    return request.param


@pytest.fixture(params=["tcp", "tls"])
def transport(request):
    return request.param


@pytest.fixture
def server_settings(paradigm, transport, tls_settings):
    return {"paradigm": paradigm} | (tls_settings if transport == "tls" else {})
