"""Keys as etcd has them, under /PREFIX/, and our transactions as etcd's requests. No I/O."""

from collections.abc import Iterator, Sequence

from bucketwheel.server.cluster.store.base import Delete, Entry, Put, Transaction, size_of
from bucketwheel.server.cluster.store.etcd.messages import (
    Compare,
    KeyValue,
    Operation,
    PutKey,
    Range,
    TxnRequest,
)

# etcd's default --max-txn-ops. A nested transaction may have only what the outer one leaves over.
MAX_OPERATIONS = 128
BATCH_BYTES = 2**19  # A third of its default --max-request-bytes. A larger transaction goes alone.
BYTES_PER_OPERATION = 32  # Tags, lengths and a revision or a lease.


class Keys:
    def __init__(self, prefix: str) -> None:
        self.root = f"/{prefix}/".encode()

    def under(self, prefix: str) -> Range:
        start = self._stored(prefix)
        return Range(start, start[:-1] + bytes([start[-1] + 1]))  # UTF-8 has no byte 255.

    def entry(self, stored: KeyValue) -> Entry:
        key = stored.key[len(self.root) :].decode(errors="backslashreplace")
        return Entry(key, stored.value, stored.create_revision, stored.mod_revision)

    def transaction(self, transactions: Sequence[Transaction]) -> TxnRequest:
        """One request, with each transaction nested in it, so that each succeeds or fails alone."""
        nested = [Operation(request_txn=self._nested(transaction)) for transaction in transactions]
        # etcd 3.4 does not hold nested writes to its quota, and would let them fill the disk. A
        # write in the branch that is never taken makes it look. Deleting stays possible when full.
        writes = any(
            isinstance(change, Put) for transaction in transactions for change in transaction.then
        )
        return TxnRequest([], nested, failure=[Operation(PutKey(self.root))] if writes else [])

    def batches(self, transactions: Sequence[Transaction]) -> Iterator[slice]:
        """Divide them into runs that each fit one request."""
        start = widest = total = 0
        for index, transaction in enumerate(transactions):
            width = max(len(transaction.expect), len(transaction.then))
            operations = len(transaction.expect) + len(transaction.then) + 1
            size = size_of(transaction) + operations * (len(self.root) + BYTES_PER_OPERATION)
            widest, total = max(widest, width), total + size
            if index > start and (
                index - start + 1 + widest > MAX_OPERATIONS or total > BATCH_BYTES
            ):
                yield slice(start, index)
                start, widest, total = index, width, size
        if transactions:
            yield slice(start, len(transactions))

    def _nested(self, transaction: Transaction) -> TxnRequest:
        compare = [
            Compare(self._stored(key), revision) for key, revision in transaction.expect.items()
        ]
        return TxnRequest(compare, [self._operation(change) for change in transaction.then])

    def _operation(self, change: Put | Delete) -> Operation:
        if isinstance(change, Put):
            return Operation(PutKey(self._stored(change.key), change.value, change.lease))
        doomed = self.under(change.key) if change.is_prefix else Range(self._stored(change.key))
        return Operation(request_delete_range=doomed)

    def _stored(self, key: str) -> bytes:
        return self.root + key.encode()
