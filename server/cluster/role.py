"""The name and the store that the settings give a node."""

import socket
from functools import partial

from bucketwheel.server.cluster.members import Role
from bucketwheel.server.settings import Settings


def own_name(settings: Settings) -> str:
    return settings.node_name or socket.gethostname()


def role_in_etcd(settings: Settings) -> Role:
    from bucketwheel.server.cluster.store import etcd  # Only now: aiohttp is slow to import.

    name = own_name(settings)
    return Role(name, partial(etcd.connect, settings), server=name)
