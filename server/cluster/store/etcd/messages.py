"""Our keys and transactions as requests to etcd's JSON gateway, and what it answers. No I/O.

The gateway ignores a misspelt field, and leaves out one that is false or zero. So requests are
typed, and answers have defaults. Bytes travel as base64, and 64-bit numbers may come as text.
Errors are told apart by their text, as etcd's own client does: one code covers several.
"""

from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from msgspec import Struct, field

from bucketwheel.server.cluster.store import (
    Delete,
    Entry,
    LeaseGone,
    Put,
    StoreError,
    StoreRefused,
    Transaction,
    Unreachable,
    size_of,
)

T = TypeVar("T")
# etcd's default --max-txn-ops. A nested transaction may have only what the outer one leaves over.
MAX_OPERATIONS = 128
BATCH_BYTES = 2**19  # A third of its default --max-request-bytes. A larger transaction goes alone.
BYTES_PER_OPERATION = 32  # Tags, lengths and a revision or a lease.


class ResponseHeader(Struct):
    cluster_id: int
    revision: int = 0
    raft_term: int = 0


class Answer(Struct):
    header: ResponseHeader


class Failure(Struct):
    message: str


class Streamed(Struct, Generic[T]):
    """One line of a stream. Its status was 200 before it could know of an error."""

    result: T | None = None
    error: Failure | None = None


class Version(Struct):
    etcdserver: str


class AuthRequest(Struct):
    name: str
    password: str


class Token(Answer):
    token: str


class Grant(Struct):
    seconds: int = field(name="TTL")


class LeaseId(Struct):
    id: int = field(name="ID")


class LeaseAnswer(Answer):
    id: int = field(name="ID")
    seconds: int = field(name="TTL", default=0)  # None are left of one that has ended.


class Range(Struct, omit_defaults=True):
    key: bytes
    range_end: bytes = b""
    limit: int = 0
    revision: int = 0


class KeyValue(Struct, gc=False):
    key: bytes
    mod_revision: int
    create_revision: int = 0
    value: bytes = b""


class RangePage(Answer):
    kvs: list[KeyValue] = []
    more: bool = False


class Compare(Struct, gc=False):
    key: bytes
    mod_revision: int
    target: str = "MOD"
    result: str = "EQUAL"


class PutKey(Struct, omit_defaults=True, gc=False):
    key: bytes
    value: bytes = b""
    lease: int = 0


class Operation(Struct, omit_defaults=True):
    request_put: PutKey | None = None
    request_delete_range: Range | None = None
    request_txn: "TxnRequest | None" = None


class TxnRequest(Struct, omit_defaults=True):
    compare: list[Compare]
    success: list[Operation]
    failure: list[Operation] = []


class OperationResult(Struct, gc=False):
    succeeded: bool = False


class Response(Struct, gc=False):
    response_txn: OperationResult


class Outcomes(Answer):
    """Of a transaction whose every operation is a transaction."""

    responses: list[Response] = []


class WatchRange(Struct):
    key: bytes
    range_end: bytes
    start_revision: int
    progress_notify: bool


class Watch(Struct):
    create_request: WatchRange


class Event(Struct, gc=False):
    kv: KeyValue
    type: str = "PUT"


class Events(Answer):
    events: list[Event] = []
    created: bool = False
    canceled: bool = False
    cancel_reason: str = ""
    compact_revision: int = 0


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


class NotDone(Unreachable):
    """This member surely did nothing, so even a transaction may be sent again."""


class Absent(NotDone):
    """No connection could be made."""


class Unfit(StoreRefused):
    """What is at this URL cannot be used. The others may yet serve."""


class NotEtcd(Unfit):
    """It is a member of some other etcd."""


class LoginNeeded(StoreRefused):
    """There was no token, or it has run out."""


class LoginNotNeeded(StoreRefused):
    """etcd has no users."""


class Compacted(StoreError):
    """The history that was asked for is gone."""


NOT_AN_ETCD = (
    "Check that --etcd names client URLs, of etcd 3.4 or later, with --enable-grpc-gateway on."
)
LIMITS = "Leave etcd's --max-txn-ops and --max-request-bytes at their defaults or above."
GIVE_A_USER = "Give --etcd-user and --etcd-password-file."

MEANINGS: dict[str, tuple[type[Exception], str]] = {
    "etcdserver: no leader": (NotDone, ""),
    "too many requests": (NotDone, ""),
    "raft proposal dropped": (NotDone, ""),
    "rpc not supported for learner": (NotDone, ""),  # From 3.6, these two come with status 400.
    "etcdserver: not capable": (NotDone, ""),
    "requested lease not found": (LeaseGone, ""),
    "required revision has been compacted": (Compacted, ""),
    "duplicate key given": (ValueError, "A transaction may change each key only once."),
    "user name is empty": (LoginNeeded, GIVE_A_USER),
    "invalid auth token": (LoginNeeded, ""),
    "revision of auth store is old": (LoginNeeded, ""),
    "authentication is not enabled": (LoginNotNeeded, ""),
    "authentication failed": (StoreRefused, "Check --etcd-user and --etcd-password-file."),
    "permission denied": (
        StoreRefused,
        "Give the user's role the prefix: "
        "`etcdctl role grant-permission ROLE --prefix=true readwrite {root}`.",
    ),
    "CommonName of client": (
        StoreRefused,
        "With users on, etcd's gateway needs an --etcd-cert that has no common name.",
    ),
    "database space exceeded": (
        StoreRefused,
        "etcd is full. Run `etcdctl compact REVISION`, `etcdctl defrag --cluster` and "
        "`etcdctl alarm disarm`, and start etcd with --auto-compaction-retention=10m.",
    ),
    "too many operations": (StoreRefused, LIMITS),
    "request is too large": (StoreRefused, LIMITS),
    "larger than max": (StoreRefused, LIMITS),
    "corrupt cluster": (StoreRefused, "See `etcdctl alarm list`."),
    "HTTP request to an HTTPS server": (Unfit, "Begin the URLs in --etcd with https://."),
}
BUSY_STATUSES = {408, 429, 499, *range(500, 600)}


def fault(url: str, root: str, message: str, status: int = 503) -> Exception:
    """The exception for an error that the member at this URL gave."""
    said = f"etcd at {url} said {message.strip()[:200]!r}"
    for sign, (kind, advice) in MEANINGS.items():
        if sign in message:
            return kind(f"{said}. {advice.format(root=root)}" if advice else said)
    if status in BUSY_STATUSES:
        return Unreachable(said)
    if message.startswith("etcdserver:"):
        return StoreRefused(said)
    return Unfit(f"{url} does not answer as etcd does (HTTP status {status}). {NOT_AN_ETCD}")
