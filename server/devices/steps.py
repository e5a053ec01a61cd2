"""Call a hook that may be `async def`, from a generator that a turn runs."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, NamedTuple

from bucketwheel.fastcore.turn import current_turn

# It yields seconds to wait, or a coroutine for the app's loop, and is then sent (result, error).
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
    try:
        outcome = HookOutcome(hook(*arguments), None)
    except BaseException as error:
        outcome = HookOutcome(None, error)
    if isinstance(outcome.value, Coroutine):
        outcome = HookOutcome(*(yield outcome.value))
    if outcome.error is not None:
        drop_records()
    return outcome


def drop_records() -> None:
    if turn := current_turn():
        turn.drop_records()
