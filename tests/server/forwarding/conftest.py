import sys
import types

import pytest

from bucketwheel.server.readings.forwarding import service
from support.forwarding import Endpoint, storing_app
from support.kafka import Kafka
from support.mosquitto import Mosquitto
from support.waiting import PATIENCE


@pytest.fixture
def forwarding(serve, tmp_path):
    """forwarding(*targets) starts a server whose data folder is tmp_path."""
    return lambda *targets, **more: serve(storing_app(), data_dir=tmp_path, forward=targets, **more)


@pytest.fixture
def patient_stop(monkeypatch):
    """So that a busy machine cannot cut short the catching up at a stop."""
    monkeypatch.setattr(service, "CATCH_UP_SECONDS", PATIENCE)


@pytest.fixture
def endpoint():
    with Endpoint() as running:
        yield running


@pytest.fixture
def kafka():
    with Kafka() as running:
        yield running


@pytest.fixture
def mosquitto(tmp_path):
    with Mosquitto(tmp_path) as running:
        yield running


@pytest.fixture
def named(monkeypatch):
    """named(function) gives it a name that --forward takes."""
    module = types.ModuleType("users_module")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def named(function, name="send"):
        setattr(module, name, function)
        return f"{module.__name__}:{name}"

    return named
