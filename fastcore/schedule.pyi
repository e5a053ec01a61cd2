from collections.abc import Callable

from bucketwheel.fastcore.turn import Runner

class Schedule:
    def __init__(
        self,
        runner: Runner,
        new_ready_set: Callable[[], object],
        *,
        one_call: bool,
        watches_growth: bool,
    ) -> None: ...
