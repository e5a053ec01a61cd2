cdef extern from "poller.h" nogil:
    enum:
        READABLE "BW_READABLE"
        WRITABLE "BW_WRITABLE"
        MAX_EVENTS "BW_MAX_EVENTS"

    ctypedef struct Poller "bw_poller":
        pass
    ctypedef struct Watch "bw_watch":
        void* owner
        int interest
    ctypedef struct Event "bw_event":
        void* owner
        int ready

    bint poller_open "bw_poller_open" (Poller*)
    void poller_close "bw_poller_close" (Poller*)
    bint poller_set "bw_poller_set" (Poller*, Watch*, int fd, int interest)
    int poller_wait "bw_poller_wait" (Poller*, Event* events, int milliseconds)
