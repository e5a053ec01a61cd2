"""How a server takes part in a cluster: under what name, and through which coordinator."""

import socket
from dataclasses import dataclass
from functools import partial

from bucketwheel.server.cluster.coordination import Connect
from bucketwheel.server.settings import Settings


@dataclass(frozen=True)
class Role:
    name: str
    connect: Connect
    server: str  # The name that the workers of one supervisor share. Otherwise its own.
    seat: int | None = None  # A worker's, in its supervisor's rota.


def own_name(settings: Settings) -> str:
    return settings.node_name or socket.gethostname()


def role_in_etcd(settings: Settings) -> Role:
    from bucketwheel.server.cluster.backends import etcd  # Only now: aiohttp is slow to import.

    name = own_name(settings)
    return Role(name, partial(etcd.connect, settings), server=name)
