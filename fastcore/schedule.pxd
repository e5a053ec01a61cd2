from cpython.pythread cimport PyThread_type_lock

from bucketwheel.fastcore.turn cimport TurnOptions, Runner, Turn


cdef class Schedule:
    cdef Runner runner
    cdef object new_ready_set
    cdef bint one_call, watches_growth

    cdef PyThread_type_lock lock  # Not a Mutex, since strategies run under it. Guards the rest.
    cdef object ready
    cdef object waiting_logins
    cdef bint login_is_next, closed
    cdef dict watched  # Mailbox -> (its turn, the ready set that holds it).

    cdef Turn take(self, void* issuer, TurnOptions options)
    cdef Turn choose(self, object ready, object inbox)
    cdef int add(self, object ready, Turn turn, object time) except -1
    cdef Turn pick(self, object ready, object time)
    cdef int close(self) except -1
