"""Find the user's App from MODULE[:APP] or FILE.py[:APP].

A target that names nothing raises StartupError. An error in the user's own code passes through.
"""

import gc
import importlib
import importlib.machinery
import importlib.util
import io
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

from bucketwheel.paradigms.names import did_you_mean, nearest
from bucketwheel.server.app import App
from bucketwheel.server.collector import collector
from bucketwheel.server.errors import StartupError, without_password
from bucketwheel.server.settings import Settings

YOUNG_OBJECTS = 20_000  # Between two runs of the garbage collector.
FORMS = "Give MODULE:APP or FILE.py[:APP], or nothing to run the collector."


def served_app(target: str | None, settings: Settings) -> App:
    """The user's app, or else the collector, in a process that is there to serve it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # What handlers print survives os._exit.
    # Thousands of calls can be under way, and at Python's 700 each of their objects is scanned
    # again and again. Before the import, so that the app may choose otherwise.
    gc.set_threshold(YOUNG_OBJECTS, *gc.get_threshold()[1:])
    sys.path.insert(0, os.getcwd())  # For the user's app or paradigm.
    assert settings.data_dir is not None
    return collector(settings.data_dir) if target is None else load_app(target)


def load_app(target: str) -> App:
    source, name = _split(target)
    module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    return _find_app(module, name or "app")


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
    raise StartupError(f"There is no module {shown} in this folder or installed.{hint} {FORMS}")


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
