"""All that nodes need of a lock service: leases, compare-and-set and watch.

It is a store of keys with one revision, which rises with every change and across restarts. Every
call is linearizable. One event loop uses a KeyValueStore, and may have many calls under way.
"""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from msgspec import Struct

# Of one Transaction. They leave room under etcd's 128 operations and 1.5 MiB.
MAX_TRANSACTION_KEYS = 100  # In `expect`, and again in `then`.
MAX_TRANSACTION_BYTES = 2**20  # Keys and values together.


class StoreError(Exception):
    """The message names the cause."""


class Unreachable(StoreError):
    """No answer came in time. A change may have been made, or may yet be."""


class StoreRefused(StoreError):
    """Trying again will not help until someone acts: a wrong password, a full store."""


class LeaseGone(StoreError):
    """The lease has run out, or was revoked."""


class Entry(Struct, frozen=True, array_like=True, gc=False):
    key: str
    value: bytes
    created: int  # Revisions.
    modified: int


class Update(Struct, frozen=True, array_like=True):
    """Applying it brings a copy up to `revision`. It never holds only part of a revision."""

    revision: int
    changes: list[tuple[str, Entry | None]]  # In order. None is a deletion.
    is_snapshot: bool = False  # These are all the keys there are: forget any others.


class Put(Struct, frozen=True, array_like=True, tag=True):
    key: str
    value: bytes
    lease: int = 0  # If given, the key is deleted when that ends.


class Delete(Struct, frozen=True, array_like=True, tag=True):
    key: str
    is_prefix: bool = False


class Transaction(Struct, frozen=True, array_like=True):
    """Make all the changes at once, if each key was last modified at that revision; 0 is absent."""

    expect: dict[str, int]
    then: list[Put | Delete]


def check_limits(transaction: Transaction) -> None:
    if max(len(transaction.expect), len(transaction.then)) > MAX_TRANSACTION_KEYS:
        raise ValueError(
            f"a transaction may expect {MAX_TRANSACTION_KEYS} keys, and change as many"
        )
    if len({change.key for change in transaction.then}) < len(transaction.then):
        raise ValueError("a transaction may change each key only once")
    if size_of(transaction) > MAX_TRANSACTION_BYTES:
        raise ValueError(
            f"a transaction may take {MAX_TRANSACTION_BYTES:,} bytes, not {size_of(transaction):,}"
        )


def size_of(transaction: Transaction) -> int:
    keys = [*transaction.expect, *(change.key for change in transaction.then)]
    values = [change.value for change in transaction.then if isinstance(change, Put)]
    return sum(len(key.encode()) for key in keys) + sum(map(len, values))


class KeyValueStore(Protocol):
    """Any call may raise Unreachable or StoreRefused, and none waits for ever."""

    # Whether the store may break what grant() and renew() promise. Nodes then allow for it.
    may_end_leases_early: bool

    async def grant(self, seconds: int) -> int:
        """Return a new lease, which lasts at least this long from when it was asked for."""

    async def renew(self, lease: int) -> None:
        """Make it last as long again, from when this was called. Raises LeaseGone."""

    async def revoke(self, lease: int) -> None:
        """End it now, with its keys. Harmless if it has ended."""

    async def read(self, prefix: str) -> list[Entry]:
        """Every key that starts so, however many, as of one revision, in the order of the keys."""

    async def transact(self, transactions: Sequence[Transaction]) -> list[int | None]:
        """Try each, and return a revision that includes it, or None where `expect` did not hold.

        Any number may be given, and they are batched. They stand or fall singly and in any order,
        so none may change a key that another names. Raises LeaseGone for a Put's lease, and
        ValueError for a transaction past the limits above.
        """

    def watch(self, prefix: str) -> AsyncGenerator[Update, None]:
        """A snapshot, then every change in order, for ever.

        It rides out breaks by itself and raises nothing. Where it cannot catch up, because the
        history is gone, it gives a new snapshot.
        """


Connect = Callable[[], AbstractAsyncContextManager[KeyValueStore]]
