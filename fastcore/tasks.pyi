from collections.abc import Callable
from typing import Any

from bucketwheel.fastcore.turn import Turn

class TaskQueue:
    def __init__(
        self,
        most: int,
        *,
        call_on_loop: Callable[[Callable[[], None]], object],
        call_later: Callable[[float, Callable[[], None]], object],
    ) -> None: ...
    def new_turn(self) -> AsyncTurn: ...
    def running_turns(self) -> list[AsyncTurn]: ...
    def __len__(self) -> int: ...
    def close(self) -> None: ...

class AsyncTurn(Turn):
    @property
    def coroutine(self) -> Any: ...
