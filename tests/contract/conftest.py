"""Every test in this folder runs once for each paradigm."""

import pytest

from support.harness import PARADIGMS


@pytest.fixture(params=PARADIGMS)
def paradigm(request):
    return request.param


@pytest.fixture
def server_settings(paradigm):
    return {"paradigm": paradigm}
