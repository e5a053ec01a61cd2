"""Find a paradigm by the name that --paradigm gives."""

import difflib
import importlib
import inspect

from bucketwheel.paradigms.base import Paradigm
from bucketwheel.paradigms.thread_per_connection import ThreadPerConnection
from bucketwheel.paradigms.thread_per_object import ThreadPerObject
from bucketwheel.paradigms.thread_per_request import ThreadPerRequest
from bucketwheel.paradigms.thread_pool import ThreadPool

PARADIGMS: dict[str, type[Paradigm]] = {
    "thread-per-connection": ThreadPerConnection,
    "thread-per-request": ThreadPerRequest,
    "thread-pool": ThreadPool,
    "thread-per-object": ThreadPerObject,
}


class UnknownParadigm(ValueError):
    """The message names the cause and the fix."""


def load(name: str | type) -> type[Paradigm]:
    """Take a built-in name in any letter case, module:Class, or the class itself."""
    found = name if isinstance(name, type) else _import(name) if ":" in name else _built_in(name)
    if not (isinstance(found, type) and issubclass(found, Paradigm)):
        raise UnknownParadigm(f"{name!r} is not a subclass of bucketwheel.paradigms.Paradigm")
    if inspect.isabstract(found):
        raise UnknownParadigm(f"{name!r} must define run()")
    return found


def _built_in(name: str) -> type[Paradigm]:
    key = name.strip().lower().replace("_", "-")
    if key in PARADIGMS:
        return PARADIGMS[key]
    close = difflib.get_close_matches(key, PARADIGMS, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise UnknownParadigm(
        f"unknown paradigm {name!r}.{hint} Choose from {', '.join(PARADIGMS)}, or module:Class."
    )


def _import(name: str) -> object:
    module_name, _, class_name = name.partition(":")
    if not all(part.isidentifier() for part in module_name.split(".")):
        raise UnknownParadigm(f"paradigm {name!r} is not of the form module:Class")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports failed.
        raise UnknownParadigm(
            f"paradigm {name!r}: no module {module_name!r} here or on PYTHONPATH"
        ) from None
    if not hasattr(module, class_name):
        raise UnknownParadigm(f"paradigm {name!r}: {module_name} has no class {class_name!r}")
    return getattr(module, class_name)
