"""What a call between nodes is: its declaration, its messages, and the ways that it can fail."""

import json
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from bucketwheel.server.errors import RequestError

MAX_MESSAGE_BYTES = 16 * 2**20

Request = TypeVar("Request")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Call(Generic[Request, Answer]):
    """Both ends share one of these. Its types are any that msgspec converts."""

    name: str
    request: type[Request]
    answer: type[Answer]
    needs_lease: bool = True  # Then a node in doubt of its lease does not take it.


class CallError(Exception):
    """The message names the cause."""


class NotDelivered(CallError):
    """The call has not run, and never will. So it is safe to make again, there or elsewhere."""


class NoAnswer(CallError):
    """The call may have run, or may yet."""


class CallRefused(CallError, RequestError):
    """The function that answers raised RequestError, with this message and status."""


def encode(*parts: object) -> bytes:
    """With the standard library, since msgspec's JSON cannot hold an id's lone surrogate."""
    message = json.dumps(msgspec.to_builtins(parts), separators=(",", ":")).encode()
    if len(message) > MAX_MESSAGE_BYTES:
        raise ValueError(f"a message may take {MAX_MESSAGE_BYTES:,} bytes, not {len(message):,}")
    return message


def decode(message: bytes) -> Any:
    return json.loads(message)
