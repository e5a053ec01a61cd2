"""bucketwheel cluster: the nodes, the leader and their devices, from a node or from etcd itself."""

import asyncio
import json as jsonlib
import sys

from bucketwheel.clients.admin import Json
from bucketwheel.clients.flag_types import Switch
from bucketwheel.server.cli.figures import counted, duration, print_table
from bucketwheel.server.cli.remote import NEARBY, Target, reaching
from bucketwheel.server.cli.sources import load_settings, setting_flags, short_errors
from bucketwheel.server.errors import SettingError, StartupError
from bucketwheel.server.logs import printable
from bucketwheel.server.settings import DECLARATIONS, Settings

HEADINGS = ("NODE", "STATE", "ROLE", "DEVICES", "ONLINE", "ADDRESS", "FOR NODES", "PID", "UP")
NUMBERS = {"DEVICES", "ONLINE", "PID"}


@setting_flags([name for name in DECLARATIONS if name.startswith("etcd")])
def cluster(*, json: Switch = False, target: Target = NEARBY, **flags: str) -> None:
    """List the nodes of a running server's cluster. With `--etcd`, ask etcd and no node.

    Parameters
    ----------
    json
        Print one JSON object.
    """
    if not flags:
        with reaching(target) as server:
            _show(server.cluster(), json)
        return
    with short_errors():
        settings = load_settings(flags, target.config)
        if not settings.etcd or target.admin:
            raise SettingError("To ask etcd, give --etcd URL, and no --admin.")
        _show(asyncio.run(_ask_etcd(settings)), json)


async def _ask_etcd(settings: Settings) -> Json:
    from bucketwheel.server.cluster.status import read_cluster_status
    from bucketwheel.server.cluster.store import etcd  # Only now: aiohttp is slow to import.
    from bucketwheel.server.cluster.store.base import StoreError

    try:
        async with etcd.connect(settings) as store:
            return await read_cluster_status(store) | {"node": None}
    except StoreError as error:
        raise StartupError(f"Cannot read the cluster: {str(error).rstrip('.')}.") from None


def _show(cluster: Json, as_json: bool) -> None:
    nodes = cluster["nodes"]
    if as_json:
        print(jsonlib.dumps(cluster, indent=2))
    elif not nodes:
        print("No node is in this cluster. Is --etcd-prefix theirs?", file=sys.stderr)
    else:
        print_table(HEADINGS, map(_row, nodes), NUMBERS)
        devices = counted(sum(node["devices"] for node in nodes), "device")
        leader = f"The leader is {cluster['leader']}." if cluster["leader"] else "None leads now."
        print(printable(f"{counted(len(nodes), 'node')}, holding {devices}. {leader}"))
        for error in filter(None, (node["error"] for node in nodes)):
            print(f"bucketwheel: {printable(error)}.", file=sys.stderr)


def _row(node: Json) -> tuple[str, ...]:
    return (
        node["name"],
        node["state"],
        "leader" if node["leader"] else "-",
        f"{node['devices']:,}",
        "-" if node["online"] is None else f"{node['online']:,}",
        node["address"],
        node["url"],
        str(node["pid"]),
        duration(node["uptime_seconds"]),
    )
