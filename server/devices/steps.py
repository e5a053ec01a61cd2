"""Call a hook that may be `async def`, from a generator that a turn runs."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, NamedTuple

from bucketwheel.fastcore.turn import current_turn

# It yields a coroutine for the app's loop, or seconds to wait. No thread is held meanwhile.
Steps = Generator[Coroutine[Any, Any, Any] | float, Any, None]


class HookOutcome(NamedTuple):
    value: Any
    error: BaseException | None

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


def call_hook(
    hook: Callable[..., object], *arguments: object
) -> Generator[Coroutine[Any, Any, Any], Any, HookOutcome]:
    """If it raises, what it has put to a sink is dropped."""
    is_waiting = False
    try:
        if is_waiting := isinstance(value := hook(*arguments), Coroutine):
            value = yield value
    except BaseException as error:
        if is_waiting and isinstance(error, GeneratorExit):  # The drain was abandoned.
            raise
        drop_records()
        return HookOutcome(None, error)
    return HookOutcome(value, None)


def drop_records() -> None:
    if turn := current_turn():
        turn.drop_records()
