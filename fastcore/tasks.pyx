"""Calls that go on after their turn has ended, and hold no thread: `async def` hooks, and Retry.

    worker: the hook returns a coroutine -> TaskQueue -> the app's loop runs it as a task

An AsyncTurn takes over the turn's mailbox, so its device still has one call at a time. A message
hook that succeeds is finished on the loop. Everything else goes back to the front of the mailbox,
so that error hooks, and the server's own code around a hook, only ever run on a worker.
"""

import asyncio
from collections import deque

cimport cython
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_DECREF

from bucketwheel.fastcore.frame cimport Chain, chain_of, new_call
from bucketwheel.fastcore.histogram cimport observe
from bucketwheel.fastcore.native cimport Atomic, exchange, load, now, peek, store
from bucketwheel.fastcore.turn cimport BEGUN, Request, Turn, running_turn, set_running_turn

from bucketwheel.fastcore.errors import Retry


cdef extern from "Python.h":
    int PYGEN_NEXT
    int PyIter_Send(object iterator, object value, PyObject** result) except -1

cdef enum:
    MANY_TASKS = 64  # Past this the watchdog sends the replies, and leaves the GIL to the loop.
    STARTED_AT_ONCE = 256  # Between these, the loop gets to run the tasks that are due.


@cython.final
cdef class TaskQueue:
    """Coroutines on their way to the app's loop. Past `most` tasks, they wait here.

    It holds one for each device at most, or for each pending frame of an unordered app.
    """

    cdef object call_on_loop, call_later
    cdef Py_ssize_t most
    cdef object waiting
    cdef Atomic is_woken, is_closed
    cdef set running  # Only the loop's thread changes it.

    def __init__(self, most, *, call_on_loop, call_later):
        """call_on_loop(function) and call_later(seconds, function) are called from any thread."""
        self.most = most
        self.call_on_loop = call_on_loop
        self.call_later = call_later
        self.waiting = deque()
        self.running = set()

    def new_turn(self):
        cdef AsyncTurn turn = AsyncTurn.__new__(AsyncTurn)
        turn.queue = self
        return turn

    def running_turns(self):
        """From any thread, in no order."""
        return list(self.running.copy())

    def __len__(self):
        return len(self.running)

    def close(self):
        """From any thread. No more tasks start, and the outcomes of those that run are dropped."""
        store(&self.is_closed, True)
        if self.waiting or self.running:
            self.wake()

    cdef int add(self, AsyncTurn turn) except -1:
        self.waiting.append(turn)
        return self.wake()

    cdef int wake(self) except -1:
        if not load(&self.is_woken) and not exchange(&self.is_woken, True):
            self.call_on_loop(self._start_tasks)
        return 0

    def _start_tasks(self):
        cdef AsyncTurn turn
        loop = asyncio.get_running_loop()
        store(&self.is_woken, False)
        if load(&self.is_closed):
            while self.waiting:
                (<AsyncTurn>self.waiting.popleft()).awaited.close()
            for turn in self.running:
                turn.task.cancel()
            return
        for _ in range(STARTED_AT_ONCE):
            if not self.waiting or len(self.running) >= self.most:
                return
            turn = self.waiting.popleft()
            turn.thread_id = PyThread_get_thread_ident()
            turn.started_at = turn.call_started_at = now()
            self.running.add(turn)
            turn.task = asyncio.Task(turn, loop=loop, name="hook")
        self.wake()

    cdef int remove(self, AsyncTurn turn) except -1:
        if len(self.running) >= self.most:
            self.wake()
        self.running.discard(turn)
        turn.task = None
        return 0


@cython.final
cdef class AsyncTurn(Turn):
    """To asyncio it is a coroutine. It is the current turn only while the hook's own task runs."""

    cdef TaskQueue queue
    cdef object awaited  # A coroutine, or seconds to wait.
    cdef object task
    cdef Chain frames  # Of the message hook, or to run again.
    cdef object steps  # Or else the generator that yielded `awaited`,
    cdef Request request  # the request that it has yet to finish, if any,
    cdef object outcome  # and the (result, error) to resume it with.

    @property
    def coroutine(self):
        return self.awaited

    cdef int take_over(self, Turn turn, object awaited, Chain frames, object steps,
                       Request request) except -1:
        self.runner, self.mailbox, self.device = turn.runner, turn.mailbox, turn.device
        self.handler, self.outbound, self.phase = turn.handler, turn.outbound, BEGUN
        self.ticket = turn.ticket
        self.started_at = self.call_started_at = turn.call_started_at
        self.writes, turn.writes = turn.writes, None
        self.awaited, self.frames, self.steps, self.request = awaited, frames, steps, request
        self.defers_failures = True
        self.mailbox.begin_async_call()
        return 0

    cdef int launch(self) except -1:
        if isinstance(self.awaited, float):
            self.queue.call_later(self.awaited, self._waited)
        else:
            self.queue.add(self)
        return 0

    def _waited(self):
        if self.steps is not None:
            return self._go_back_to_a_worker()
        if self.frames.length:
            self.mailbox.post_ahead(self.frames, False)
        self.leave()

    def __next__(self):
        return self.step(None, None)

    def send(self, value):
        return self.step(value, None)

    def throw(self, error, *_):
        return self.step(None, error)

    def close(self):
        self.awaited.close()

    def __await__(self):
        return self

    cdef object step(self, object value, object thrown):
        cdef PyObject* sent
        cdef int status
        error = result = None
        set_running_turn(<void*>self)
        try:
            if thrown is not None:
                return self.awaited.throw(thrown)
            status = PyIter_Send(self.awaited, value, &sent)
            result = <object>sent
            Py_DECREF(result)
            if status == PYGEN_NEXT:
                return result
        except StopIteration as stop:
            result = stop.value
        except BaseException as raised:
            error = raised
        finally:
            set_running_turn(NULL)
        if peek(&self.runner.hub.table.is_traced):
            self.call_started_at = now()
            self.runner.hub.trace_turn(self, 0 if isinstance(error, Retry) else self.frames.length)
        self.queue.remove(self)
        if not load(&self.queue.is_closed):
            self.finish(result, error)
        raise StopIteration

    cdef int finish(self, object result, object error) except -1:
        if self.steps is not None:
            self.outcome = result, error
            self._go_back_to_a_worker()
            return 0
        cdef Py_ssize_t finished = self.conclude(self.frames, result, error)
        observe(&self.runner.hub.handler_time, &self.handlings, now() - self.started_at)
        self.count(max(finished, 0))
        self.leave()
        return 0

    def _go_back_to_a_worker(self):
        self.mailbox.post_ahead(chain_of(new_call(self._resume, self.outbound)), True)
        self.leave()

    def _resume(self):
        cdef Turn turn = running_turn()
        turn.writes, self.writes = self.writes, None
        turn.owes_flush = True
        turn.drive(self.steps, self.request, self.outcome)

    cdef int leave(self) except -1:
        # With no reply, the flush frees a mailbox that is parked behind a frame just put back.
        self.owes_flush |= not self.holds_mailbox
        if self.owes_flush and len(self.queue.running) > MANY_TASKS:
            self.outbound.flush_soon()
        else:
            self.flush()
        self.release_mailbox()
        self.mailbox.end_async_call()
        return 0
