# Atomics, locks and the clock. Times are nanoseconds on the monotonic clock.
#
# One rule holds for every Mutex: whoever holds it never waits for the GIL or runs Python code.
# So a thread may take one with or without the GIL.

from libc.stdint cimport int64_t


cdef extern from "<pthread.h>" nogil:
    ctypedef struct Mutex "pthread_mutex_t":
        pass
    ctypedef struct Condition "pthread_cond_t":
        pass
    int mutex_init "pthread_mutex_init" (Mutex*, void* attributes)
    int mutex_destroy "pthread_mutex_destroy" (Mutex*)
    int lock "pthread_mutex_lock" (Mutex*)
    int unlock "pthread_mutex_unlock" (Mutex*)
    int condition_destroy "pthread_cond_destroy" (Condition*)
    int notify "pthread_cond_signal" (Condition*)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from "native.h" nogil:
    const int64_t NEVER "INT64_MAX"
    const int64_t MICROSECOND "INT64_C(1000)"
    const int64_t MILLISECOND "INT64_C(1000000)"
    const int64_t SECOND "INT64_C(1000000000)"

    ctypedef struct Atomic "bw_atomic":
        pass
    int64_t load "bw_load" (Atomic*)
    void store "bw_store" (Atomic*, int64_t)
    int64_t exchange "bw_exchange" (Atomic*, int64_t)
    int64_t fetch_add "bw_fetch_add" (Atomic*, int64_t)
    int64_t fetch_or "bw_fetch_or" (Atomic*, int64_t)
    bint compare_swap "bw_compare_swap" (Atomic*, int64_t* expected, int64_t)
    int64_t peek "bw_peek" (Atomic*)
    void poke "bw_poke" (Atomic*, int64_t)
    void tally "bw_tally" (Atomic*, int64_t)

    int64_t now "bw_now" ()
    int64_t cpu_time "bw_cpu_time" ()
    void expect_many_waiters "bw_expect_many_waiters" ()
    void condition_init "bw_cond_init" (Condition*)
    bint wait_until "bw_cond_wait" (Condition*, Mutex*, int64_t deadline)


cdef inline int64_t duration(object seconds) except -1:
    """Seconds as nanoseconds. None, and anything too long to add to now(), is NEVER."""
    if seconds is None or seconds > 1e9:
        return NEVER
    if not seconds >= 0:
        raise ValueError(f"a time-out must be 0 or more seconds, not {seconds!r}")
    return <int64_t>(<double>seconds * 1e9)


cdef inline int64_t deadline_after(object seconds) except -1:
    cdef int64_t wait = duration(seconds)
    return NEVER if wait == NEVER else now() + wait
