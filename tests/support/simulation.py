"""One worker on a simulated clock, taking the turns that a strategy picks. A turn is one call."""

from collections import deque
from dataclasses import dataclass

from bucketwheel.paradigms.strategies import STRATEGIES, Tuning
from bucketwheel.paradigms.strategies.ready_set import ReadySet


@dataclass
class Figures:
    cost: float = 1.0
    selectivity: float = 1.0
    batch: int = 1


class Device:
    """Both a device and its place in the ready set. Its queues hold each item's time of arrival."""

    def __init__(self, id, stages, group=None, priority=0, deadline=None):
        self.id, self.group, self.priority, self.deadline = id, group, priority, deadline
        self.device = self
        self.stage = None
        self.queues = [deque() for _ in range(stages)]

    @property
    def runnable(self):
        return tuple(map(len, self.queues))

    @property
    def backlog(self):
        return len(self.queues[0])

    @property
    def arrived_at(self):
        return min(queue[0] for queue in self.queues if queue)


class Simulation:
    def __init__(self, strategy, stages=(), *, max_wait=0, ageing=0):
        self.ready = ReadySet(lambda: STRATEGIES[strategy](Tuning(ageing, stages)), max_wait)
        self.stages = stages or [Figures()]
        self.now = 0.0
        self.devices = {}
        self.finished = []  # (id, when it arrived, when it left)

    def send(self, id, frames=1, *, stage=0, **terms):
        if id not in self.devices:
            self.devices[id] = Device(id, len(self.stages), **terms)
        device = self.devices[id]
        tell = self.ready.grew if any(device.runnable) else self.ready.add
        device.queues[stage].extend([self.now] * frames)
        tell(device, self.now)

    def turn(self):
        """Return the id and the stage that ran. With none chosen, the oldest item goes on."""
        device = self.ready.pick(self.now)
        stage, device.stage = device.stage, None
        if stage is None:
            stage = max(each for each, items in enumerate(device.runnable) if items)
        self.now += self.stages[stage].cost
        queue = device.queues[stage]
        assert queue, "the strategy chose a stage with nothing to do"
        items = [queue.popleft() for _ in range(min(len(queue), self.stages[stage].batch))]
        if stage + 1 < len(self.stages):
            device.queues[stage + 1].extend(items)
        else:
            self.finished += [(device.id, arrived_at, self.now) for arrived_at in items]
        if any(device.runnable):
            self.ready.add(device, self.now)
        return device.id, stage

    def run(self, turns=None):
        """Return whose each turn was: this many, or all that there are."""
        ids = []
        while self.ready and len(ids) != turns:
            ids.append(self.turn()[0])
        return ids
