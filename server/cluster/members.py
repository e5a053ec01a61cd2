"""Who a node is: its role in the cluster, and the record that it shows the others."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import msgspec

from bucketwheel.server.cluster.store.base import Connect, Entry
from bucketwheel.server.settings import Settings, own_name

State = Literal["starting", "running", "draining"]


class Member(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    server: str  # The name that the workers of one supervisor share. Otherwise its own.
    slot: int | None = msgspec.field(default=None, name="seat")  # As in Role.
    state: State = "starting"
    address: str = ""  # Where devices reach it.
    url: str = ""  # Where other nodes do.
    machine: str = ""  # The same for nodes that share a loopback interface.
    is_on_loopback: bool = False  # Then only those can reach its URL.
    pid: int = 0
    started_at: float = 0
    lease_seconds: int = 0
    job_threads: int = 0
    lease: int = 0  # Identifies this membership. An ended lease is never reused.
    revision: int = 0  # Of its key. Not stored.


def decode_member(entry: Entry) -> Member:
    member = msgspec.json.decode(entry.value, type=Member)
    return msgspec.structs.replace(member, revision=entry.modified)


@dataclass(frozen=True)
class Role:
    name: str
    connect: Connect
    server: str  # The name that the workers of one supervisor share. Otherwise its own.
    slot: int | None = None  # A worker's slot in the accept balancer.


def role_in_etcd(settings: Settings) -> Role:
    from bucketwheel.server.cluster.store import etcd  # Only now: aiohttp is slow to import.

    name = own_name(settings)
    return Role(name, partial(etcd.connect, settings), server=name)
