"""Find a paradigm or a strategy by its name, and suggest a name for one that is misspelt."""

import importlib
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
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
        raise UnknownName(
            f"unknown {self._noun} {name!r}.{did_you_mean(key, self.built_in)} "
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


def nearest(typed: str, known: Iterable[str]) -> str | None:
    """Return the known name that `typed` looks like a slip for, if any."""
    by_folded = {name.casefold(): name for name in known}
    matches = get_close_matches(typed.casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" to end a message with, or "" if no known name is near."""
    name = nearest(typed, known)
    return f" Did you mean {name}?" if name else ""
