"""Find what to serve: the user's App from MODULE[:APP] or FILE.py[:APP], or those of --listen.

A target that names nothing raises StartupError. An error in the user's own code passes through.
"""

import gc
import importlib
import importlib.machinery
import importlib.util
import inspect
import io
import os
import pkgutil
import sys
from collections.abc import Collection, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from bucketwheel.fastcore.switch_interval import allow_tuning
from bucketwheel.paradigms.names import did_you_mean, nearest
from bucketwheel.server import protocols
from bucketwheel.server.app import App
from bucketwheel.server.collector import collector
from bucketwheel.server.devices.listener import Listener
from bucketwheel.server.errors import StartupError, without_password
from bucketwheel.server.setting_kinds import LISTEN_KEYS, ListenSpec
from bucketwheel.server.settings import Settings

YOUNG_OBJECTS = 20_000  # Between two runs of the garbage collector.
FORMS = "Give MODULE:APP or FILE.py[:APP], or nothing to run the collector."
BUILT_IN = (*protocols.NAMES, "auto", "collector")
FOR_PYTHON = ("admit", "on_reading")  # A protocol's keywords that take functions.


def served_app(target: str | None, settings: Settings) -> App | list[Listener]:
    """The listeners, the user's app or the collector, in a process that is there to serve them."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # What handlers print survives os._exit.
    # Thousands of calls can be under way, and at Python's 700 each of their objects is scanned
    # again and again. Before the import, so that the app may choose otherwise.
    gc.set_threshold(YOUNG_OBJECTS, *gc.get_threshold()[1:])
    allow_tuning()
    sys.path.insert(0, os.getcwd())  # For the user's app or paradigm.
    assert settings.data_dir is not None
    if settings.listen:
        apps = _Apps(settings.data_dir)
        return [
            Listener(apps.of(each), each.port, host=each.host, transport=each.transport)
            for each in settings.listen
        ]
    return collector(settings.data_dir) if target is None else load_app(target)


def load_app(target: str) -> App:
    source, name = _split(target)
    return _find_app(_import(source), name or "app")


def is_built_in(target: str) -> bool:
    return target.lower() in BUILT_IN


class _Apps:
    """Listeners that name the same app, with the same options, share it."""

    def __init__(self, data_dir: Path) -> None:
        self._collector = cache(partial(collector, data_dir))
        self._modules: dict[object, ModuleType] = {}
        self._protocols: list[tuple[str, Mapping[str, Any], App]] = []

    def of(self, spec: ListenSpec) -> App | dict[str, App]:
        name = spec.app.lower()
        if name in protocols.NAMES:
            return self._protocol(name, spec.options)
        _check_options(spec.app, spec.options, protocols.NAMES if name == "auto" else ())
        if name == "auto":
            return {x: self._protocol(x, spec.options.get(x, {})) for x in protocols.NAMES}
        if name == "collector":
            return self._collector()
        source, attribute = _split(spec.app)
        key = Path(source).resolve() if source.endswith(".py") else source
        if key not in self._modules:
            try:
                self._modules[key] = _import(source)
            except _NoSuchModule:
                raise StartupError(
                    f"--listen names {spec.app}, which is no protocol and no module."
                    f"{did_you_mean(name, BUILT_IN)} Give MODULE:APP, FILE.py[:APP] or one of: "
                    f"{', '.join(BUILT_IN)}."
                ) from None
        return _find_app(self._modules[key], attribute or "app")

    def _protocol(self, name: str, options: Mapping[str, Any]) -> App:
        if not isinstance(options, Mapping):
            raise StartupError(f"Under auto, {name} must be a table of its options.")
        options = {key.lower().replace("-", "_"): value for key, value in options.items()}
        for its_name, its_options, app in self._protocols:
            if (its_name, its_options) == (name, options):
                return app
        factory = protocols.app_factory(name)
        known = [x for x in inspect.signature(factory).parameters if x not in FOR_PYTHON]
        _check_options(name, options, known)
        self._protocols.append((name, options, app := factory(**options)))
        return app


class _NoSuchModule(StartupError):
    pass


def _check_options(app: str, options: Iterable[str], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            everything = [*LISTEN_KEYS, *known]
            raise StartupError(
                f"The [[listen]] table of {app} has {name}, which is not one of its keys."
                f"{did_you_mean(name, everything)} They are: {', '.join(everything)}."
            )


def _import(source: str) -> ModuleType:
    return _import_file(Path(source)) if source.endswith(".py") else _import_module(source)


def source_folder(target: str) -> Path | None:
    """Where the app's file or top-level package is, without running any of it."""
    source, _ = _split(target)
    if source.endswith(".py"):
        return Path(source).resolve().parent
    spec = importlib.machinery.PathFinder.find_spec(source.partition(".")[0], ["", *sys.path])
    if spec is None:
        return None
    folders = spec.submodule_search_locations or [os.path.dirname(spec.origin or "")]
    return Path(next(iter(folders))).resolve()


def _split(target: str) -> tuple[str, str]:
    source, colon, name = target.rpartition(":")
    return (source, name) if colon and not name.endswith(".py") else (target, "")


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path.absolute())
    if not (path.is_file() and spec and spec.loader):
        near = nearest(path.stem, (each.stem for each in path.parent.glob("*.py")))
        fix = f"Did you mean {path.with_stem(near)}?" if near else FORMS
        raise StartupError(f"There is no file {path}. {fix}")
    sys.path.insert(0, str(path.resolve().parent))  # As `python FILE.py` does, for its siblings.
    module = importlib.util.module_from_spec(spec)
    # A user's queue.py must not replace the standard module.
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    if not name or name.startswith(".") or "/" in name:
        hint = f" Did you mean {name}.py?" if Path(f"{name}.py").is_file() else ""
        shown = without_password(name)  # A space in the list of --etcd sends a URL here.
        raise StartupError(f"{shown!r} is neither a module nor a .py file.{hint} {FORMS}")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports failed.
    package = name.split(".")[:-1]
    beside = pkgutil.iter_modules([str(Path(*package))], "".join(f"{part}." for part in package))
    hint = did_you_mean(name, (each.name for each in beside))
    if package and Path(*package).with_suffix(".py").is_file():
        hint = f" Did you mean {':'.join(name.rsplit('.', 1))}?"
    shown = without_password(name)
    if name.lower() in BUILT_IN:
        hint = f" Did you mean --listen {name.lower()}=PORT?"
    raise _NoSuchModule(f"There is no module {shown} in this folder or installed.{hint} {FORMS}")


def _find_app(module: ModuleType, name: str) -> App:
    found = getattr(module, name, None)
    if isinstance(found, App):
        return found
    where = getattr(module, "__file__", None) or module.__name__
    if hasattr(module, name):
        cause = f"{name} in {where} is of type {type(found).__name__}, not bucketwheel.server.App."
    else:
        cause = f"{where} has nothing named {name}."
    apps = [key for key, value in vars(module).items() if isinstance(value, App)]
    if apps:
        raise StartupError(f"{cause} Did you mean :{nearest(name, apps) or ' or :'.join(apps)}?")
    raise StartupError(f"{cause} Add `{name} = App()` at its top level.")
