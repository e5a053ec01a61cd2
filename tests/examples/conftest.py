"""Every test in this folder that starts a server runs once for each paradigm."""

import pytest

from support.harness import PARADIGMS


@pytest.fixture(params=PARADIGMS)
def server_settings(request):
    return {"paradigm": request.param}
