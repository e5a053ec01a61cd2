"""Fair: groups with no recent work first, then busy groups in rotation.

The two levels are the new and old flow lists of RFC 8290. There a flow is forgotten when its place
in the rotation comes up empty. Here a device is also absent while its turn runs, and a flooder
would come back as new. So a group's place is the number of its last turn, which it keeps while it
is away. One that was away for a whole rotation is then ahead of every busy group.
"""

import itertools
from collections import OrderedDict
from collections.abc import Hashable

from bucketwheel.paradigms.strategies.base import Strategy, Tuning, Waiting
from bucketwheel.paradigms.strategies.ranking import Ranking

NEW = 0  # The place of a group with no turn on record.
# Past this the group served longest ago is forgotten, which would have gone first anyway.
GROUPS_REMEMBERED = 10_000


class Fair(Strategy):
    def __init__(self, tuning: Tuning) -> None:
        super().__init__(tuning)
        self._rotation: Ranking[Hashable] = Ranking()  # The groups that have a member waiting.
        self._members: dict[Hashable, OrderedDict[Waiting, None]] = {}
        self._group_of: dict[Waiting, Hashable] = {}  # device.group may change while it waits.
        self._last_turn: OrderedDict[Hashable, int] = OrderedDict()  # Oldest first.
        self._turns = itertools.count(NEW + 1)

    def add(self, waiting: Waiting, now: float) -> None:
        device = waiting.device
        # The tuple keeps a group apart from a device of the same name.
        group = self._group_of[waiting] = device.id if device.group is None else (device.group,)
        if group not in self._members:
            self._members[group] = OrderedDict()
            self._rotation.put(group, self._last_turn.get(group, NEW))
        self._members[group][waiting] = None

    def pick(self, now: float) -> Waiting:
        waiting = next(iter(self._members[self._rotation.pop()]))
        self._give_turn(waiting)
        return waiting

    def remove(self, waiting: Waiting) -> None:
        self._rotation.remove(self._group_of[waiting])
        self._give_turn(waiting)

    def _give_turn(self, waiting: Waiting) -> None:
        group = self._group_of.pop(waiting)
        turn = self._last_turn[group] = next(self._turns)
        self._last_turn.move_to_end(group)
        if len(self._last_turn) > GROUPS_REMEMBERED:
            self._last_turn.popitem(last=False)
        del self._members[group][waiting]
        if self._members[group]:
            self._rotation.put(group, turn)
        else:
            del self._members[group]
