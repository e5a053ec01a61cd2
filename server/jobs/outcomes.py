"""Call a template's functions, on a job thread, and turn whatever they do into plain data.

Nothing here touches the store or the scheduler, which may be on another node.
"""

import json
import traceback
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import msgspec

from bucketwheel.server.devices.commands import Busy
from bucketwheel.server.devices.connection import sent_commands
from bucketwheel.server.devices.device import Device
from bucketwheel.server.errors import NotSent
from bucketwheel.server.jobs.model import Partition
from bucketwheel.server.jobs.templates import Template, Values
from bucketwheel.server.logs import log

MAX_RESULT_BYTES = 256 * 1024  # As JSON.
MAX_COMBINED_BYTES = 4 * 2**20
MAX_ERROR_LENGTH = 1000


@dataclass(frozen=True)
class Outcome:
    succeeded: bool
    result: str | None = None  # JSON.
    error: str | None = None
    may_retry: bool = False
    is_unsent: bool = False  # It failed only because its first command could not be sent.


def run_partition(
    template: Template, shared: Values, partition: Partition, device: Device | None
) -> Outcome:
    sent = sent_commands.count
    try:
        if device is not None:
            value = template.function(device, **shared)
        else:
            arguments = template.arguments_of(partition.key, partition.parameters, shared)
            value = template.function(**arguments)
    except BaseException as error:
        # Time-outs and disconnects are routine, so they get no traceback.
        if not isinstance(error, TimeoutError | ConnectionError):
            log.exception("job %s: partition %r failed", template.name, partition.key)
        has_sent = sent_commands.count != sent
        return Outcome(
            False,
            error=summary(error),
            may_retry=template.idempotent or not has_sent,
            is_unsent=not has_sent and device is not None and _was_not_sent(device, error),
        )
    try:
        return Outcome(True, _as_json(value, MAX_RESULT_BYTES))
    except BaseException as error:
        # The function has done its work, so --retries must not run it again.
        return Outcome(False, error=f"result not kept: {summary(error)}")


def _was_not_sent(device: Device, error: BaseException) -> bool:
    return isinstance(error, Busy) or (isinstance(error, NotSent) and error.device_id == device.id)


def run_combine(template: Template, results: Sequence[Any]) -> Outcome:
    assert template.combine is not None
    try:
        return Outcome(True, _as_json(template.combine(results), MAX_COMBINED_BYTES))
    except BaseException as error:
        log.exception("job %s: combine failed", template.name)
        return Outcome(False, error=f"combine failed: {summary(error)}")


def summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()[:MAX_ERROR_LENGTH]


class Results(Sequence[Any]):
    """What combine is given: every partition's result in order, fetched a page at a time."""

    def __init__(self, total: int, page_from: Callable[[int], list[list[Any]]]) -> None:
        self._numbers = range(total)
        self._page_from = page_from
        self._page: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in self._numbers[index]]
        if (number := self._numbers[index]) not in self._page:
            self._page = {each: result for each, _, _, result, _ in self._page_from(number)}
        return json.loads(self._page[number])


def _as_json(value: object, most_bytes: int) -> str:
    text = _encoder.encode(value)
    if len(text) > most_bytes:
        raise ValueError(f"it takes {len(text):,} bytes as JSON, and the limit is {most_bytes:,}")
    return text


def _plainer(value: object) -> object:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode(errors="backslashreplace")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set):
        return list(value)
    return msgspec.to_builtins(value, builtin_types=[bytes])


_encoder = json.JSONEncoder(allow_nan=False, default=_plainer)
