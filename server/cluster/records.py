"""What the cluster's keys hold: who its members are, and who holds each device. No I/O.

A device has one key, with a queue of tickets:

    [a]  --b claims-->  [a, b]  --a finishes its frames, and lets go-->  [b]

A ticket holds the device once each before it has left, or its lease has ended. Every change is a
compare-and-set. The key has no lease of its own, and always keeps its newest ticket, so that a node
that was away can tell whether anyone has had the device since.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import msgspec
from msgspec import Struct

from bucketwheel.server.cluster.store import Connect, Entry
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


class Ticket(Struct, frozen=True, array_like=True, gc=False):
    lease: int
    serial: int  # Among those of its node.
    revision: int = 0  # Of the claim, which is written as 0, since the writer cannot know it yet.


class ClaimRecord(Struct, frozen=True, array_like=True, gc=False):
    tickets: tuple[Ticket, ...] = ()  # Oldest first.
    login: int = 0  # The revision of the newest login's claim, or NEW_LOGIN in that very write.
    accepted_at: int = 0  # That login's place in its port's queue, if it came to a worker.
    authenticated: int = 0  # 1 if a claimant has proved the id. Stored only then.
    modified: int = 0  # Not stored.

    @property
    def newest(self) -> int:
        """The revision of the newest claim."""
        return self.tickets[-1].revision if self.tickets else 0


NOBODY = ClaimRecord()
NEW_LOGIN = -1

_decoder = msgspec.json.Decoder(ClaimRecord)


def decode_record(entry: Entry) -> ClaimRecord:
    stored = _decoder.decode(entry.value)
    *older, last = stored.tickets
    return ClaimRecord(
        (*older, Ticket(last.lease, last.serial, last.revision or entry.modified)),
        entry.modified if stored.login == NEW_LOGIN else stored.login,
        stored.accepted_at,
        stored.authenticated,
        entry.modified,
    )


def encode_record(record: ClaimRecord) -> bytes:
    stored = [record.tickets, record.login, record.accepted_at]
    return msgspec.json.encode([*stored, 1] if record.authenticated else stored)
