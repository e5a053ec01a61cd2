"""Which data folder a command means when no source gives --data-dir.

./bucketwheel-data              a server that was started here
./bucketwheel-data/nodes/NAME   each node that was started here with --etcd
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bucketwheel.clients.admin import AdminClient, AdminError, NoServer, Refused
from bucketwheel.server.cli.sources import DEFAULT_DATA_DIR, NODES_DIR, folder_flag, with_defaults
from bucketwheel.server.collector import DATABASE_FILE
from bucketwheel.server.errors import StartupError

PROBE_SECONDS = 1.0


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


def readings_folder(given: Mapping[str, Any]) -> Path:
    """Each node stores its own readings. Raises StartupError rather than guess between them."""
    candidates = _candidates(given)
    found = [folder for folder in candidates if (folder / DATABASE_FILE).exists()]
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
