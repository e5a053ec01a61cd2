"""Who holds a device: one key for each, with a queue of tickets. There is no I/O here.

    [a]  --b claims-->  [a, b]  --a finishes its frames, and lets go-->  [b]

A ticket holds the device once each before it has left, or its lease has ended. Every change is a
compare-and-set. The key has no lease of its own, and always keeps its newest ticket, so that a node
that was away can tell whether anyone has had the device since.
"""

import msgspec
from msgspec import Struct

from bucketwheel.server.cluster.store.base import Entry


class Ticket(Struct, frozen=True, array_like=True, gc=False):
    lease: int
    serial: int  # Among those of its node.
    revision: int = 0  # Of the claim, which is written as 0, since the writer cannot know it yet.


class ClaimRecord(Struct, frozen=True, array_like=True, gc=False):
    tickets: tuple[Ticket, ...] = ()  # Oldest first.
    login: int = 0  # The revision of the newest login's claim, or NEW_LOGIN in that very write.
    accepted_at: int = 0  # That login's place in its port's queue, if it came to a worker.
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
        entry.modified,
    )


def encode_record(record: ClaimRecord) -> bytes:
    return msgspec.json.encode([record.tickets, record.login, record.accepted_at])
