"""The built-in protocols. Each module has `app(...)`, and a `decode` that does no I/O."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from bucketwheel.server.app import App
from bucketwheel.server.net.signatures import NAMES

__all__ = ["NAMES", "app_factory", "auto"]


def app_factory(name: str) -> Callable[..., App]:
    """The function `app` of the protocol with this name."""
    factory: Callable[..., App] = import_module(f"{__name__}.{name}").app
    return factory


def auto(**for_all: Any) -> dict[str, App]:
    """An app for each protocol, for a Listener that tells them apart by their first bytes.

    It takes admit= and on_reading=. To give one protocol options, replace its app in the result.
    """
    return {name: app_factory(name)(**for_all) for name in NAMES}
