from libc.stdint cimport int64_t, uint64_t

from bucketwheel.fastcore.buffer cimport Buffer
from bucketwheel.fastcore.outbound cimport Outbound, Status
from bucketwheel.fastcore.frame cimport Chain, Frame
from bucketwheel.fastcore.framers.framing cimport Cursor, Cut, Ending, NativeFramer, Outcome
from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.lifecycle cimport State
from bucketwheel.fastcore.links cimport Link, is_linked, link_last
from bucketwheel.fastcore.mailbox cimport Mailbox
from bucketwheel.fastcore.native cimport Atomic
from bucketwheel.fastcore.poller cimport Watch
from bucketwheel.fastcore.tap cimport Recorded

cdef enum:
    READ_BYTES = 64 << 10
    MAX_READ_AHEAD_BYTES = 16 << 20
    FIRST_BYTES = 32
    FREE_LOGINS = 3  # The login time-out stands still for this many calls of the hook.


cdef enum Source:
    FLOWING
    CUT_OFF  # By the peer or the network: an unfinished frame is an error.
    STOPPED  # By us: an unfinished frame is only discarded.


# Whether it holds the grant to finish a large frame while the budget is spent.
cdef enum LargeFrameGrant:
    NOT_WANTED
    WANTED
    GRANTED
    USED


cdef struct Report:
    Link link
    void* inbound
    bint closed


cdef class Inbound:
    cdef Hub hub
    cdef readonly Outbound outbound
    cdef readonly Mailbox login_mailbox
    cdef object identify
    cdef bint identifies_once, reports_first_bytes, has_secrets
    # Progress: its first bytes came, noise was skipped, or a read-ahead ended.
    cdef Report progress_report, close_report
    cdef char[FIRST_BYTES] first
    cdef Atomic first_size
    cdef Atomic skipped  # Noise not yet reported.

    # Guarded by the hub's lock.
    cdef Link login
    cdef uint64_t login_hash
    cdef readonly int64_t login_number  # Rises in the order that logins were read.

    # admit() sets these while the login pauses reading. Otherwise they are the reader's.
    cdef Mailbox mailbox
    cdef NativeFramer other_framer  # The one to follow the login's; after that, the login's.
    cdef Frame* first_frame
    cdef Cursor cursor

    # The reader's alone.
    cdef object stream_filter
    cdef Py_ssize_t withheld  # By the filter: part of a TLS record.
    cdef bint filter_is_busy  # With a handshake step, whose result it has yet to pass on.
    cdef Status status  # As last seen.
    cdef Buffer input
    cdef Source source
    cdef Ending ending
    cdef const char* reason
    cdef Py_ssize_t left_to_read  # -1 for no limit.
    cdef bint needs_input  # The input holds no whole frame.
    cdef State last_state  # In which its input ended.
    cdef bint paused, ended, peer_is_done, needs_gil
    cdef LargeFrameGrant grant
    cdef Link grant_link
    # When it last read a whole ration while it held the grant.
    cdef int64_t grant_progress_bytes, grant_progress_at
    cdef int64_t read_at  # We read only when starved, so every whole frame is from the last read.
    cdef int64_t clock  # When the present round of the reader began.
    cdef int64_t opened_at, heard_at  # Both move on by the length of every pause.
    cdef int64_t paused_at, lingering_since, draining_since
    cdef int64_t bulk_read_at  # When a read last brought what could be a full segment.
    cdef int64_t idleness  # During a drain: recent time between frames, less that in mid-frame.
    cdef bint was_paused  # Since the last read.
    cdef bint is_shutting  # We ended a drain by shutting the socket.
    cdef int64_t unfinished  # Bytes of the frame that was under way when we stopped reading.
    cdef int64_t busy_at  # When a sweep last found it waiting for replies.
    cdef int64_t in_flight, took_at  # Bytes sent and not acknowledged, and when that last changed.
    cdef int64_t logins  # Frames given to the login hook.
    cdef bint login_is_late, has_named_device
    cdef readonly bint had_fault  # For other threads, only once it has closed.
    cdef readonly int64_t received, thrown_away  # For other threads, only once it has closed.
    cdef Link everyone, due
    cdef Watch watch
    cdef int ready

    cdef void advance(self, bint readable, char* scratch) noexcept nogil
    cdef void resume_filter(self) noexcept nogil
    cdef void apply_stop_request(self) noexcept nogil
    cdef void follow_drain(self) noexcept nogil
    cdef void observe_pace(self, int64_t gap, Py_ssize_t size, Py_ssize_t most) noexcept nogil
    cdef bint drain_may_end(self, int64_t time) noexcept nogil
    cdef bint read_ahead(self, char* scratch) noexcept nogil
    cdef Py_ssize_t room(self) noexcept nogil
    cdef Py_ssize_t ration(self) noexcept nogil
    cdef Py_ssize_t allowance(self) noexcept nogil
    cdef void take_grant(self) noexcept nogil
    cdef void release_grant(self) noexcept nogil
    cdef void read(self, Py_ssize_t most, char* scratch) noexcept nogil
    cdef Py_ssize_t receive(self, Py_ssize_t most, char* scratch) noexcept nogil
    cdef void note_first_bytes(self, const char* data, Py_ssize_t size) noexcept nogil
    cdef void keep(self, const char* data, Py_ssize_t size) noexcept nogil
    cdef void peer_ended(self, Py_ssize_t result) noexcept nogil
    cdef void unfilter(self, const char* data, Py_ssize_t size) noexcept
    cdef void check_filter_failure(self) noexcept
    cdef void discard(self, const char* data, Py_ssize_t size) noexcept nogil
    cdef void frame_input(self) noexcept nogil
    cdef Py_ssize_t cut_frames(self, const char* data, Py_ssize_t size) noexcept nogil
    cdef void route(self, Frame* frame, Py_ssize_t input_bytes) noexcept nogil
    cdef bint find_mailbox(self, Frame* frame) noexcept
    cdef bint is_answer(self, Frame* frame) noexcept
    cdef void note_login(self, Frame* frame) noexcept nogil
    cdef void post(self, Chain frames, Mailbox mailbox, Py_ssize_t input_bytes) noexcept nogil
    cdef void post_fault(self, const char* data, Py_ssize_t size, const char* problem,
                         void* error) noexcept nogil
    cdef void break_off(self, const char* data, Py_ssize_t size, Cut* cut) noexcept nogil
    cdef void end(self) noexcept nogil
    cdef void throw_away(self, Py_ssize_t size) noexcept nogil
    cdef void set_paused(self, bint paused) noexcept nogil

    # Only while the hub is tapped.
    cdef void tap(self, Recorded kind, const char* data, Py_ssize_t size) noexcept nogil
    cdef void tap_cut(self, Outcome outcome, const char* data, Cut* cut) noexcept nogil
    cdef void tap_waiting(self, Py_ssize_t size) noexcept nogil
    cdef void tap_name(self, Frame* frame) noexcept


cdef inline void make_due(Inbound inbound, Link* due) noexcept nogil:
    if not is_linked(&inbound.due):
        link_last(due, &inbound.due)


cdef inline bint waits_to_close(Inbound inbound) noexcept nogil:
    """Whether its next step towards closing depends on time, and so on frequent sweeps."""
    return inbound.lingering_since or inbound.source == FLOWING and (
        inbound.draining_since and inbound.needs_input
        or inbound.status.must_close_socket and inbound.input.size < MAX_READ_AHEAD_BYTES
    )
