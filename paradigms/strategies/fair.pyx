"""Fair: groups with no recent work first, then busy groups in rotation.

The two levels are the new and old flow lists of RFC 8290. There a flow is forgotten when its place
in the rotation comes up empty. Here a device is also absent while its turn runs, and a flooder
would come back as new. So a group's place is the number of its last turn, which it keeps while it
is away. One that was away for a whole rotation is then ahead of every busy group.
"""

cimport cython
from libc.stdint cimport int64_t

from bucketwheel.fastcore.links cimport Link, link_init, link_last, link_remove, pop_first
from bucketwheel.paradigms.strategies.ranking cimport Ranking

from collections import deque

from bucketwheel.paradigms.strategies.base import Strategy

# Past this many with no member waiting, the one served longest ago is forgotten. It would have
# gone first anyway.
GROUPS_REMEMBERED = 10_000


@cython.final
cdef class Group:
    cdef object key
    cdef int64_t last_turn  # 0 with none on record.
    cdef object first  # The member that has waited longest, or None.
    cdef object others  # A deque, made only for a group that needs one.
    cdef Link link  # In the list of absent groups, while no member waits.


cdef class Rotation:
    cdef Ranking present  # The groups that have a member waiting.
    cdef Link absent  # The others, served longest ago first. It borrows them from `groups`.
    cdef dict groups  # By key.
    cdef dict group_of  # By member, since device.group may change while it waits.
    cdef int64_t turns
    cdef Py_ssize_t most_absent

    def __cinit__(self):
        self.present, self.groups, self.group_of = Ranking(), {}, {}
        self.most_absent = GROUPS_REMEMBERED
        link_init(&self.absent, NULL)

    def add(self, waiting, now):
        device = waiting.device
        name = device.group
        # The tuple keeps a group apart from a device of the same name.
        key = device.id if name is None else (name,)
        cdef Group group = self.groups.get(key)
        if group is None:
            group = self.groups[key] = Group.__new__(Group)
            group.key = key
            link_init(&group.link, <void*>group)
        self.group_of[waiting] = group
        if group.first is None:
            group.first = waiting
            link_remove(&group.link)
            self.present.put(group, group.last_turn)
        elif group.others is None:
            group.others = deque([waiting])
        else:
            group.others.append(waiting)

    def pick(self, now):
        cdef Group group = self.present.pop()
        waiting = group.first
        self.give_turn(group, waiting)
        return waiting

    def remove(self, waiting):
        cdef Group group = self.group_of[waiting]
        self.present.remove(group)
        self.give_turn(group, waiting)

    @cython.final
    cdef int give_turn(self, Group group, object waiting) except -1:
        del self.group_of[waiting]
        self.turns += 1
        group.last_turn = self.turns
        if waiting is group.first:
            group.first = group.others.popleft() if group.others else None
        else:
            group.others.remove(waiting)
        if group.first is not None:
            self.present.put(group, group.last_turn)
            return 0
        group.others = None
        link_last(&self.absent, &group.link)
        if len(self.groups) - len(self.present.heap) > self.most_absent:
            group = <Group>pop_first(&self.absent)
            del self.groups[group.key]
        return 0


class Fair(Rotation, Strategy):
    """A compiled class cannot derive from a Python one, so this joins the two."""
