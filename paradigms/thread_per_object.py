"""Thread per object: each device is owned by one thread, across reconnects, until it is forgotten.

A thread takes on objects_per_thread devices before the next is started. At the limit, a new device
shares the least loaded thread. A thread ends with its last device.
"""

import threading

from bucketwheel.fastcore.dispatcher import Desk, Turns
from bucketwheel.fastcore.turn import Turn
from bucketwheel.paradigms.base import Options, Paradigm
from bucketwheel.paradigms.threads import Threads

MAX_LOGINS = 64


class ThreadPerObject(Paradigm):
    """One thread runs all of a device's turns, across reconnects."""

    default_threads = 1000

    def __init__(self, turns: Turns, threads: Threads, options: Options) -> None:
        super().__init__(turns, threads, options)
        threads.are_many = True
        self._lock = threading.Lock()  # Guards changes to the three below.
        self._owners: dict[object, Desk] = {}
        self._loads: dict[Desk, int] = {}
        self._with_room: set[Desk] = set()

    def run(self) -> None:
        # This desk owns nothing. It is there to hand out turns while every owner is busy.
        self.turns.serve(Desk(), self._owner_of)

    def max_logins(self) -> int:
        return min(super().max_logins(), MAX_LOGINS)

    def device_forgotten(self, device: object) -> None:
        with self._lock:
            if desk := self._owners.pop(device, None):
                self._set_load(desk, self._loads[desk] - 1)

    def _owner_of(self, turn: Turn) -> Desk | None:
        if desk := self._owners.get(turn.device):
            return desk
        if turn.device is None:
            # A login has no object yet, and must not hold up the thread of one.
            self.threads.start(turn.run, counted=False, name="login")
            return None
        with self._lock:
            desk = self._owners[turn.device] = self._choose_desk(f"device-{turn.device.id}")
            self._set_load(desk, self._loads.get(desk, 0) + 1)
            return desk

    def _choose_desk(self, name: str) -> Desk:
        if self._with_room:
            return self._with_room.pop()
        desk = Desk()
        start = self.threads.try_start if self._loads else self.threads.start
        if start(self.turns.serve, desk, self._owner_of, name=name):
            return desk
        return min(self._loads, key=self._loads.__getitem__, default=desk)

    def _set_load(self, desk: Desk, load: int) -> None:
        self._loads[desk] = load
        self._with_room.discard(desk)
        if load == 0:
            del self._loads[desk]
            self.turns.close_desk(desk)
        elif load < self.options.objects_per_thread:
            self._with_room.add(desk)
