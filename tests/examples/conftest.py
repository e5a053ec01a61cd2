"""Every test in this folder that starts a server runs once for each paradigm."""

import pytest

from support.harness import PARADIGMS


@pytest.fixture(params=PARADIGMS)
def server_settings(request):
    return {"paradigm": request.param}


@pytest.fixture
def full_disk(monkeypatch):
    """Makes printing to standard output fail."""
    real_print = print

    def fail(*args, file=None, **options):
        if file is None:
            raise OSError("no space left")
        real_print(*args, file=file, **options)

    monkeypatch.setattr("builtins.print", fail)
