"""Where a command's settings come from: flags outrank variables, which outrank the config file.

A name that is no setting is refused in each of them, and an error names the value's source.
"""

import inspect
import os
import re
import shlex
import sys
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from cyclopts import Group, Parameter

from bucketwheel.clients.admin import AdminClient, AdminError, NoServer, Refused
from bucketwheel.paradigms.names import did_you_mean, nearest
from bucketwheel.server.errors import SettingError, StartupError
from bucketwheel.server.readings.sqlite_store import DATABASE_FILE
from bucketwheel.server.setting_kinds import TEXT
from bucketwheel.server.settings import (
    DECLARATIONS,
    OPERATING,
    SCHEDULING,
    TOPICS,
    Declaration,
    Settings,
    own_name,
)

PREFIX = "BUCKETWHEEL_"
PROBE_SECONDS = 1.0

CONFIG_VARIABLE = f"{PREFIX}CONFIG"
TOKEN_VARIABLE = f"{PREFIX}ADMIN_TOKEN"  # For the commands that take --admin; not a setting.
# What Kubernetes sets in every pod for a Service named bucketwheel or bucketwheel-*, as NAME=VALUE.
SERVICE_VARIABLE = re.compile(
    r"""\w+_(
        SERVICE_HOST=.+
        | SERVICE_PORT(_\w+)?=\d+
        | PORT=(tcp|udp|sctp)://.+
        | PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?=.+
    )""",
    re.VERBOSE,
)
DEFAULT_DATA_DIR = Path("bucketwheel-data")
NODES_DIR = DEFAULT_DATA_DIR / "nodes"
APP = replace(TEXT, expected='text such as "meters.py" or "meters:app"')
FILE_KEYS = {**DECLARATIONS, "app": Declaration(OPERATING, None, APP, "The app to serve.")}
PARADIGMS_HELP = """
- `thread-pool`: any worker runs any device's frames. Start with this.
- `thread-per-connection`: a thread for each socket, which ends with it.
- `thread-per-object`: a thread for each device, across its reconnects.
- `thread-per-request`: a new thread for each frame.
"""
HELP_GROUPS = {
    topic: Group(topic.title, sort_key=place, help=PARADIGMS_HELP if topic is SCHEDULING else "")
    for place, topic in enumerate(TOPICS, 1)
}

Command = TypeVar("Command", bound=Callable[..., object])


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return PREFIX + name.upper()


def folder_flag(folder: Path) -> str:
    """How to name a data folder to a command."""
    if folder.parent == NODES_DIR:
        return f"--node-name {shlex.quote(folder.name)}"
    return f"--data-dir {shlex.quote(str(folder))}"


def setting_flags(names: Iterable[str]) -> Callable[[Command], Command]:
    """Show cyclopts a flag for each named setting, in place of the command's **flags."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        flags = [_as_parameter(name) for name in names]
        command.__annotations__ |= {each.name: each.annotation for each in flags}
        vars(command)["__signature__"] = signature.replace(parameters=own + flags)
        return command

    return decorate


def load_settings(flags: Mapping[str, str], config: Path | None) -> Settings:
    """Merge the three sources. The result always has a data_dir."""
    return with_defaults(given_settings(flags, config))


def config_file(flag: Path | None) -> Path | None:
    named = flag or os.environ.get(CONFIG_VARIABLE)
    return Path(named).expanduser() if named else None


def given_settings(flags: Mapping[str, str], config: Path | None) -> dict[str, Any]:
    """Only the settings that a source names, and "app" if the config file has it."""
    # An empty variable counts as unset, as in `BUCKETWHEEL_PORT= bucketwheel serve`.
    variables = {
        key: text
        for key, text in os.environ.items()
        if key.startswith(PREFIX) and text and not SERVICE_VARIABLE.fullmatch(f"{key}={text}")
    }
    variables.pop(TOKEN_VARIABLE, None)
    variables.pop(CONFIG_VARIABLE, None)
    config = config_file(config)
    return (
        (_from_file(config) if config else {})
        | _from_variables(variables)
        | {name: DECLARATIONS[name].parse(text, flag(name)) for name, text in flags.items()}
    )


def with_defaults(given: Mapping[str, Any]) -> Settings:
    """Each node of a cluster has a folder of its own, so that several can start in one place."""
    settings = Settings().updated({name: given[name] for name in given if name != "app"})
    folder = NODES_DIR / own_name(settings) if settings.etcd else DEFAULT_DATA_DIR
    return settings.updated({"data_dir": settings.data_dir or folder})


def _as_parameter(name: str) -> inspect.Parameter:
    declaration = DECLARATIONS[name]
    default = declaration.default
    described = Parameter(
        help=declaration.help,
        metavar=declaration.kind.placeholder,
        show_default=False if default is None else declaration.kind.show(default),
        group=HELP_GROUPS[declaration.topic],
        negative_iterable=(),
    )
    annotation = Annotated[declaration.kind.flag_type, described]  # type: ignore[name-defined]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _from_variables(variables: Mapping[str, str]) -> dict[str, object]:
    values = {}
    names = {variable(name): name for name in DECLARATIONS}
    for key, text in variables.items():
        if key not in names:
            # Without the prefix, or every variable would look like every other.
            near = nearest(key.removeprefix(PREFIX), [*DECLARATIONS, "config", "admin_token"])
            fix = f"Did you mean {variable(near)}?" if near else "Unset it."
            raise SettingError(f"The variable {key} is not a setting. {fix}")
        values[names[key]] = DECLARATIONS[names[key]].parse(text, key)
    return values


def _from_file(path: Path) -> dict[str, object]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingError(
            f"Cannot read the config file {path}: {error.strerror}. "
            f"Check --config or {CONFIG_VARIABLE}."
        ) from None
    except UnicodeDecodeError:
        raise SettingError(f"The config file {path} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingError(
            f"The config file {path} is not TOML: {error}. "
            'Write lines such as port = 7450, and quote text: max_buffered = "64MiB".'
        ) from None

    values = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if isinstance(value, dict) and name != "listen":
            raise SettingError(f"{path} has a table [{key}]. Put settings at the top level.")
        if name not in FILE_KEYS:
            fix = did_you_mean(name, FILE_KEYS) or " See bucketwheel serve --help."
            raise SettingError(f"{key} in {path} is not a setting.{fix}")
        if name in values:
            raise SettingError(f"{path} sets {name} twice. Remove one of them.")
        values[name] = FILE_KEYS[name].parse(value, f"{key} in {path}")
    return values


def server_folder(given: Mapping[str, Any]) -> Path:
    """That of any server that runs, since each node answers for its cluster."""
    candidates = _candidates(given)
    silent = []
    for folder in candidates if len(candidates) > 1 else ():
        try:
            # Even a refusal shows that it is not frozen, and this one asks no other node.
            AdminClient(folder, timeout=PROBE_SECONDS).request("GET", "/")
        except NoServer:
            continue
        except Refused:
            pass
        except AdminError:
            silent.append(folder)
            continue
        return folder
    return (silent or candidates)[0]


def readings_folder(given: Mapping[str, Any], marker: str = DATABASE_FILE) -> Path:
    """Each node stores its own readings. Raises StartupError rather than guess between them.

    The folder is the one that has a file named `marker`.
    """
    candidates = _candidates(given)
    found = [folder for folder in candidates if (folder / marker).exists()]
    if len(found) > 1:
        choices = ", ".join(map(folder_flag, found))
        raise StartupError(f"Several servers keep readings here. Choose one with: {choices}.")
    return (found or candidates)[0]


def _candidates(given: Mapping[str, Any]) -> list[Path]:
    """At least one, the likeliest first."""
    settings = with_defaults(given)
    assert settings.data_dir is not None
    if "data_dir" in given:
        return [settings.data_dir]
    nodes = sorted(each for each in NODES_DIR.glob("*") if each.is_dir())
    if (name := settings.node_name) is None:
        return (nodes or [settings.data_dir]) if settings.etcd else [DEFAULT_DATA_DIR, *nodes]
    if NODES_DIR / name in nodes:
        return [NODES_DIR / name]
    if nodes:
        names = ", ".join(each.name for each in nodes)
        raise StartupError(f"No node named {name} was started in this folder. These were: {names}.")
    return [settings.data_dir]  # Without --etcd, a name does not move the folder.


@contextmanager
def short_errors() -> Iterator[None]:
    """End the command with a StartupError's message. Any other error keeps its traceback."""
    try:
        yield
    except StartupError as error:
        sys.exit(f"bucketwheel: {error}")
