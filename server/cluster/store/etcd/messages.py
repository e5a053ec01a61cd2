"""What is said to etcd's JSON gateway, and what it answers. No I/O.

The gateway ignores a misspelt field, and leaves out one that is false or zero. So requests are
typed, and answers have defaults. Bytes travel as base64, and 64-bit numbers may come as text.
"""

from typing import Generic, TypeVar

from msgspec import Struct, field

T = TypeVar("T")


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
