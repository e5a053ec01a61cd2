"""Min-cost: stage by stage over a device's whole backlog, after the Aurora stream manager.

So a batch stage gets all that there is, and a call's overhead is paid once. Devices take turns.
"""

from weakref import WeakKeyDictionary

from bucketwheel.paradigms.strategies.base import DeviceTerms, Tuning, Waiting
from bucketwheel.paradigms.strategies.round_robin import RoundRobin


class MinCost(RoundRobin):
    def __init__(self, tuning: Tuning) -> None:
        super().__init__(tuning)
        # The stage of each device's last turn, and how many items that stage had then.
        self._sweeps: WeakKeyDictionary[DeviceTerms, tuple[int, int]] = WeakKeyDictionary()

    def pick(self, now: float) -> Waiting:
        waiting = super().pick(now)
        runnable = waiting.runnable
        stage, before = self._sweeps.get(waiting.device, (-1, 0))
        # Frames that arrive as fast as the first stage takes them must not hold the sweep there.
        if stage >= len(runnable) or not 0 < runnable[stage] < before:
            stages = [each for each, items in enumerate(runnable) if items]
            stage = next((each for each in stages if each > stage), stages[0])
        self._sweeps[waiting.device] = stage, runnable[stage]
        waiting.stage = stage
        return waiting
