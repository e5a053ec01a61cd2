"""Turns for an app that is a pipeline: each call runs one stage, for one device.

    mailbox -> stage 0 -> buffer -> stage 1 -> buffer -> stage 2 -> reply

The buffers belong to the device, and so to whoever has its turn. A frame stays pending on its
connection until it is dropped or leaves the last stage, which keeps replies in order and counts it
in the backlog. A stage is not run while the buffer after it is full.
"""

from collections import deque

cimport cython
from libc.stdint cimport int64_t

from bucketwheel.fastcore.outbound cimport Outbound
from bucketwheel.fastcore.frame cimport MESSAGE, Chain, Frame, chain_extend, chain_of, frame_data
from bucketwheel.fastcore.native cimport MILLISECOND, lock, now, peek, unlock
from bucketwheel.fastcore.turn cimport Handler, Turn, one_result_each

from bucketwheel.fastcore.errors import Retry

# How long an item may wait for its batch while earlier stages work on frames that could join it.
cdef int64_t RIPE = 50 * MILLISECOND
cdef double RECENT_ITEMS = 1000  # The figures follow roughly this many of the latest items.


@cython.final
cdef class Reply:
    """What a stage returns to drop an item and acknowledge it."""

    cdef readonly object data

    def __cinit__(self, data):
        self.data = data

    def __repr__(self):
        return f"Reply({self.data!r})"


@cython.final
cdef class Item:
    cdef Frame* frame
    cdef object value
    cdef int64_t since


@cython.final
cdef class Step:
    """One stage and what has been measured of it. The runner's lock guards the figures."""

    cdef readonly str name
    cdef object function
    cdef Py_ssize_t batch, capacity
    cdef readonly int64_t calls, items, passed, waiting
    cdef readonly double seconds
    cdef double recent_items, recent_passed, recent_seconds

    def __cinit__(self, name, function, batch, capacity):
        self.name = name
        self.function = function
        self.batch = batch or 0
        self.capacity = capacity

    @property
    def cost(self):
        """Seconds for each item, lately. 0 until it has run."""
        return self.recent_seconds / self.recent_items if self.items else 0.0

    @property
    def selectivity(self):
        """The share of items that it passed on, lately. 1 for the last stage."""
        return self.recent_passed / self.recent_items if self.items else 1.0

    cdef void measure(self, Py_ssize_t items, Py_ssize_t passed, double seconds) noexcept nogil:
        cdef double kept = RECENT_ITEMS / (RECENT_ITEMS + items)
        self.calls += 1
        self.items += items
        self.passed += passed
        self.seconds += seconds
        self.recent_items = self.recent_items * kept + items
        self.recent_passed = self.recent_passed * kept + passed
        self.recent_seconds = self.recent_seconds * kept + seconds


@cython.final
cdef class Pipeline(Handler):
    cdef readonly tuple steps

    def __init__(self, steps):
        self.steps = tuple(steps)
        self.ordered = True  # A device has one stage call running at a time.

    cdef Turn blank_turn(self):
        cdef StagedTurn turn = StagedTurn.__new__(StagedTurn)
        turn.steps = self.steps
        return turn


@cython.final
cdef class StagedTurn(Turn):
    cdef tuple steps

    @property
    def runnable(self):
        return tuple([self.can_take(stage) for stage in range(len(self.steps))])

    cdef Py_ssize_t buffered(self, Py_ssize_t stage) except -1:
        if stage == 0:
            return peek(&self.mailbox.length) - self.mailbox.popped
        return 0 if self.mailbox.in_flight == NULL else len(self.mailbox.buffers[stage])

    cdef Py_ssize_t can_take(self, Py_ssize_t stage) except -1:
        """How many items are waiting for a stage and would fit in the buffer after it."""
        if stage == len(self.steps) - 1:
            return self.buffered(stage)
        return max(0, min(self.buffered(stage),
                          (<Step>self.steps[stage + 1]).capacity - self.buffered(stage + 1)))

    cdef Py_ssize_t call(self) except -2:
        if not self.may_run(self.mailbox.oldest()):
            return -1
        cdef Frame* first = self.mailbox.first()
        cdef bint buffers_are_empty = self.mailbox.in_flight == NULL
        if buffers_are_empty and first.kind != MESSAGE:
            self.run_other(self.mailbox.pop())
            return -1
        if self.refusal is not None:
            return self.fail(self.take_oldest(), self.refusal)

        cdef bint may_start = buffers_are_empty or self.may_add(first)
        cdef Py_ssize_t stage = -1
        if not buffers_are_empty and peek(&self.outbound.backed_up):
            # Early replies are piling up behind the oldest item, so that goes first.
            stage = self.stage_of_oldest()
        elif isinstance(self.stage, int) and 0 <= self.stage < len(self.steps):
            if self.can_take(self.stage) and (self.stage or may_start):
                stage = self.stage
            elif self.call_started_at != self.started_at:
                return -1  # That stage is done, so the strategy chooses again.
        if stage < 0:
            stage = self.ripest_stage(may_start)
        try:
            return self.run_stage(stage)
        finally:
            self.note_oldest()

    cdef Py_ssize_t stage_of_oldest(self) except -1:
        cdef Py_ssize_t stage = len(self.steps) - 1
        while stage and not self.buffered(stage):
            stage -= 1
        return stage

    cdef Frame* take_oldest(self) except NULL:
        cdef Py_ssize_t stage = self.stage_of_oldest()
        if stage == 0:
            return self.pop()
        cdef Item item = self.mailbox.buffers[stage].popleft()
        lock(&self.runner.mutex)
        (<Step>self.steps[stage]).waiting -= 1
        unlock(&self.runner.mutex)
        self.note_oldest()
        return item.frame

    cdef Py_ssize_t ripest_stage(self, bint may_start) except -1:
        """The latest stage that has all it can get; failing that, the earliest that can run."""
        cdef Py_ssize_t stage, earliest = 0
        cdef Step step
        for stage in range(len(self.steps) - 1, 0, -1):
            if not self.can_take(stage):
                continue
            step = self.steps[stage]
            if (self.buffered(stage) >= min(step.batch, step.capacity)
                    or self.call_started_at - (<Item>self.mailbox.buffers[stage][0]).since > RIPE):
                return stage
            earliest = stage
        return 0 if may_start and self.can_take(0) else earliest

    cdef list take_items(self, Py_ssize_t stage):
        cdef Py_ssize_t most = min(max((<Step>self.steps[stage]).batch, 1), self.can_take(stage))
        if stage:
            buffer = self.mailbox.buffers[stage]
            return [buffer.popleft() for _ in range(most)]
        cdef Item item
        cdef list items = []
        while not items or len(items) < most and self.may_add(self.mailbox.first()):
            item = Item.__new__(Item)
            item.frame = self.pop()
            item.value = frame_data(item.frame)[:item.frame.size]
            items.append(item)
        return items

    cdef Py_ssize_t run_stage(self, Py_ssize_t stage) except -2:
        """Returns how many frames this finished, or -1 to end the turn."""
        cdef Step step = self.steps[stage]
        cdef list items = self.take_items(stage)
        cdef Item item = items[0]
        cdef bint is_last = stage == len(self.steps) - 1
        cdef Py_ssize_t passed = 0
        self.switch_to(<Outbound>item.frame.outbound)
        failure = None
        cdef int64_t started_at = now()
        try:
            if step.batch:
                results = step.function(self.device, [(<Item>each).value for each in items])
                if results is None and not is_last:
                    raise TypeError(f"the batch stage {step.name} must return a list of results")
                results = one_result_each(results, len(items))
            else:
                results = (step.function(self.device, item.value),)
        except BaseException as error:
            self.writes = None
            if isinstance(error, Retry):
                self.is_retried = True
                return self.retry(stage, items, error.after)
            failure, results = error, (None,) * len(items)
        if self.writes is not None:
            self.submit_writes(frames_of(items))
        cdef int64_t ended_at = now()

        for item, result in zip(items, results):
            if is_last or result is None or isinstance(result, Reply):
                self.switch_to(<Outbound>item.frame.outbound)
                if failure is not None:
                    self.fail(item.frame, failure)
                else:
                    self.answer(item.frame, result.data if isinstance(result, Reply) else result)
                continue
            # Any that are too few are empty, and were left by another app's pipeline.
            if self.mailbox.buffers is None or len(self.mailbox.buffers) < len(self.steps):
                self.mailbox.buffers = [deque() for _ in self.steps]
            item.value, item.since = result, ended_at
            self.mailbox.buffers[stage + 1].append(item)
            passed += 1

        lock(&self.runner.mutex)
        step.measure(len(items), len(items) if is_last else passed, (ended_at - started_at) / 1e9)
        if stage:
            step.waiting -= len(items)
        if passed:
            (<Step>self.steps[stage + 1]).waiting += passed
        unlock(&self.runner.mutex)
        return len(items) - passed

    cdef Py_ssize_t retry(self, Py_ssize_t stage, list items, object after) except -2:
        if stage:
            self.mailbox.buffers[stage].extendleft(reversed(items))
        self.suspend(after, Chain(NULL, NULL, 0) if stage else frames_of(items), None, None)
        return -1

    cdef int note_oldest(self) except -1:
        self.mailbox.in_flight = NULL
        for buffer in self.mailbox.buffers or ():
            if buffer:
                self.mailbox.in_flight = (<Item>buffer[0]).frame
        if self.mailbox.in_flight == NULL and self.mailbox.first() == NULL:
            self.mailbox.buffers = None  # An idle device holds no memory for them.
        return 0


cdef Chain frames_of(list items) noexcept:
    cdef Chain frames = Chain(NULL, NULL, 0)
    for item in items:
        chain_extend(&frames, chain_of((<Item>item).frame))
    return frames
