"""Start a thread more cheaply than _thread does, for paradigms that start thousands a second.

Each is a new thread of the system, with a new Python state. Only its memory is reused: see
thread_start.h. Any thread may call.
"""

import atexit
import os

from cpython.ref cimport Py_DECREF, Py_INCREF
from posix.unistd cimport usleep

from bucketwheel.fastcore.native cimport Atomic, exchange, fetch_add, load, store

cdef extern from "thread_start.h":
    void bw_keep_memory()
    void bw_join_ended() nogil
    bint bw_start_thread(void (*run)(void*) noexcept nogil, void* argument)

cdef Atomic is_set_up, is_exiting
cdef Atomic starting  # Threads that have no Python state yet.


def start_thread(function):
    """Run function() on a new daemon thread. Raises RuntimeError if the system refuses one."""
    if not load(&is_set_up) and not exchange(&is_set_up, True):
        bw_keep_memory()
    Py_INCREF(function)
    fetch_add(&starting, 1)
    if load(&is_exiting) or not bw_start_thread(run, <void*>function):
        fetch_add(&starting, -1)
        Py_DECREF(function)
        raise RuntimeError("can't start new thread")


cdef void run(void* argument) noexcept nogil:
    with gil:
        fetch_add(&starting, -1)
        call(argument)


cdef void call(void* argument) noexcept:
    function = <object>argument
    Py_DECREF(function)
    function()


def _stop_starting():
    """A thread that asked for its Python state after the interpreter had gone would crash."""
    store(&is_exiting, True)
    with nogil:
        while load(&starting):
            usleep(100)
        bw_join_ended()


def _forget_starting():
    store(&starting, 0)


atexit.register(_stop_starting)
os.register_at_fork(after_in_child=_forget_starting)
