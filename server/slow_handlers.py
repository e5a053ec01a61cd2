"""Find the hooks that have run for too long, and where they are. None is ever interrupted."""

import logging
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

from bucketwheel.fastcore.turn import Runner, Turn
from bucketwheel.server.logs import log


@dataclass(frozen=True)
class SlowHandler:
    device: str | None  # None before a login.
    connection: str
    seconds: float
    where: str  # The innermost line of the stack, in short.
    stack: str

    @property
    def name(self) -> str:
        return "a hook before login" if self.device is None else f"the handler of {self.device!r}"


class SlowHandlers:
    def __init__(self, runner: Runner, limit_seconds: float) -> None:
        """With a limit of 0, none is slow."""
        self._runner = runner
        self._limit = limit_seconds
        self._logged: set[Turn] = set()

    def oldest(self, most: int, longer_than: float) -> list[SlowHandler]:
        """By the caller's own measure of slow. Any thread may call this."""
        turns = self._runner.running_turns()[:most]
        return [describe(turn) for turn in turns if turn.seconds > longer_than]

    def log_new(self) -> None:
        """Log each one once. For the loop's thread."""
        turns = self._slow_turns()
        for turn in turns:
            if turn not in self._logged and log.isEnabledFor(logging.WARNING):
                _log(describe(turn))
        self._logged = set(turns)

    def _slow_turns(self) -> list[Turn]:
        # A turn starts no handler after its first 2 ms, so its age is as good as the handler's.
        return [turn for turn in self._runner.running_turns() if 0 < self._limit < turn.seconds]


def describe(turn: Turn) -> SlowHandler:
    frame = sys._current_frames().get(turn.thread)
    where = stack = ""
    if frame:
        calls = traceback.extract_stack(frame)
        where = f"{Path(calls[-1].filename).name}:{calls[-1].lineno} in {calls[-1].name}"
        stack = "".join(calls.format())
    device = turn.device and turn.device.id
    return SlowHandler(device, str(turn.connection), turn.seconds, where, stack)


def _log(slow: SlowHandler) -> None:
    template = "%s: %s is still running after %.1f s"
    values = slow.connection, slow.name, slow.seconds
    # log.warning() can attach no stack but its own thread's.
    stack = f"Stack (most recent call last):\n{slow.stack.rstrip()}"
    log.handle(
        log.makeRecord(log.name, logging.WARNING, __file__, 0, template, values, None, sinfo=stack)
    )
