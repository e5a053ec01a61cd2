"""Find a paradigm or a strategy by the name that its setting gives."""

import difflib
import importlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from bucketwheel.paradigms.base import Paradigm
from bucketwheel.paradigms.strategies import STRATEGIES, Strategy
from bucketwheel.paradigms.thread_per_connection import ThreadPerConnection
from bucketwheel.paradigms.thread_per_object import ThreadPerObject
from bucketwheel.paradigms.thread_per_request import ThreadPerRequest
from bucketwheel.paradigms.thread_pool import ThreadPool

T = TypeVar("T")

PARADIGMS: dict[str, type[Paradigm]] = {
    "thread-per-connection": ThreadPerConnection,
    "thread-per-request": ThreadPerRequest,
    "thread-pool": ThreadPool,
    "thread-per-object": ThreadPerObject,
}


class UnknownName(ValueError):
    """The message names the cause and the fix."""


@dataclass(frozen=True)
class Catalogue(Generic[T]):
    base: type
    built_in: Mapping[str, type[T]]

    def load(self, name: str | type) -> type[T]:
        """Take a built-in name in any letter case, module:Class, or the class itself."""
        found: object = name
        if isinstance(name, str):
            found = self._import(name) if ":" in name else self._look_up(name)
        if not (isinstance(found, type) and issubclass(found, self.base)):
            package = self.base.__module__.rpartition(".")[0]
            raise UnknownName(f"{name!r} is not a subclass of {package}.{self.base.__name__}")
        if inspect.isabstract(found):
            missing = ", ".join(f"{each}()" for each in sorted(vars(found)["__abstractmethods__"]))
            raise UnknownName(f"{name!r} must define {missing}")
        return cast(type[T], found)

    def name_of(self, kind: type[T]) -> str:
        names = {each: name for name, each in self.built_in.items()}
        return names.get(kind, f"{kind.__module__}:{kind.__qualname__}")

    @property
    def _noun(self) -> str:
        return self.base.__name__.lower()

    def _look_up(self, name: str) -> type[T]:
        key = name.strip().lower().replace("_", "-")
        if key in self.built_in:
            return self.built_in[key]
        close = difflib.get_close_matches(key, self.built_in, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise UnknownName(
            f"unknown {self._noun} {name!r}.{hint} "
            f"Choose from {', '.join(self.built_in)}, or module:Class."
        )

    def _import(self, name: str) -> object:
        module_name, _, class_name = name.partition(":")
        if not all(part.isidentifier() for part in module_name.split(".")):
            raise UnknownName(f"{self._noun} {name!r} is not of the form module:Class")
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise  # The module is there, and one of its own imports failed.
            raise UnknownName(
                f"{self._noun} {name!r}: no module {module_name!r} here or on PYTHONPATH"
            ) from None
        if not hasattr(module, class_name):
            raise UnknownName(f"{self._noun} {name!r}: {module_name} has no class {class_name!r}")
        return getattr(module, class_name)


paradigms = Catalogue(Paradigm, PARADIGMS)
strategies = Catalogue(Strategy, STRATEGIES)
