# The states of a connection, and the one table of transitions between them.
#
#   HANDSHAKE -> GREETING -> AWAITING_LOGIN <-> CHECKING_LOGIN -> AWAITING_* -> READING -> DRAINING
#                    '---------------------(an app with no login)---------------^
#
# A request to stop is not a state: it can come in any of them, and the reader acts on it once the
# state lets it read. What becomes of the sending side is in Output, in outbound.pxd.

cdef enum State:
    HANDSHAKE  # Reading the PROXY header and the TLS handshake, if there are any.
    HANDSHAKE_QUEUED  # What has been read of the TLS handshake is with a handshake thread.
    GREETING  # The connect hook is queued or running.
    AWAITING_LOGIN  # The next frame goes to the login hook.
    CHECKING_LOGIN  # The login hook is queued or running.
    AWAITING_OWNERSHIP  # Accepted. In a cluster, another node may still have the device.
    AWAITING_PREDECESSOR  # An older connection of the device has frames to post first.
    AWAITING_BOTH  # Those two, which may end in either order.
    READING  # Frames go to the handler.
    DRAINING  # The input has ended. Frames are still being handled, and replies sent.
    CLOSED
    INVALID  # Not a state: the result of an event that the table does not allow.


cdef enum Event:
    HANDSHAKE_READ
    HANDSHAKE_STEP_DONE
    HANDSHAKE_DONE
    GREETED
    GREETED_FOR_LOGIN
    LOGIN_READ
    LOGIN_ACCEPTED
    LOGIN_RETURNED  # The hook has returned, whatever it said.
    OWNERSHIP_GRANTED
    OWNERSHIP_REFUSED
    PREDECESSOR_FOUND
    PREDECESSOR_DONE
    INPUT_ENDED
    CLOSE


cdef struct Transition:
    State state
    Event event
    State next


cdef inline State next_state(State state, Event event) noexcept nogil:
    cdef Transition[18] table = [
        Transition(HANDSHAKE, HANDSHAKE_READ, HANDSHAKE_QUEUED),
        Transition(HANDSHAKE_QUEUED, HANDSHAKE_STEP_DONE, HANDSHAKE),
        Transition(HANDSHAKE, HANDSHAKE_DONE, GREETING),
        Transition(HANDSHAKE, INPUT_ENDED, DRAINING),
        Transition(GREETING, GREETED, READING),
        Transition(GREETING, GREETED_FOR_LOGIN, AWAITING_LOGIN),
        Transition(AWAITING_LOGIN, LOGIN_READ, CHECKING_LOGIN),
        Transition(AWAITING_LOGIN, INPUT_ENDED, DRAINING),
        Transition(CHECKING_LOGIN, LOGIN_ACCEPTED, AWAITING_OWNERSHIP),
        Transition(CHECKING_LOGIN, LOGIN_RETURNED, AWAITING_LOGIN),
        Transition(AWAITING_OWNERSHIP, OWNERSHIP_GRANTED, READING),
        Transition(AWAITING_OWNERSHIP, OWNERSHIP_REFUSED, AWAITING_LOGIN),
        Transition(AWAITING_OWNERSHIP, PREDECESSOR_FOUND, AWAITING_BOTH),
        Transition(AWAITING_BOTH, OWNERSHIP_GRANTED, AWAITING_PREDECESSOR),
        Transition(AWAITING_BOTH, PREDECESSOR_DONE, AWAITING_OWNERSHIP),
        Transition(AWAITING_PREDECESSOR, PREDECESSOR_DONE, READING),
        Transition(READING, INPUT_ENDED, DRAINING),
        Transition(DRAINING, CLOSE, CLOSED),
    ]
    cdef int row
    for row in range(18):
        if table[row].state == state and table[row].event == event:
            return table[row].next
    # A server that abandons its drain closes from any state, while hooks may still be running.
    if event == CLOSE or state == CLOSED:
        return CLOSED
    # After an Accept, the state has already left CHECKING_LOGIN.
    return state if event == LOGIN_RETURNED else INVALID


cdef inline bint is_held(State state) noexcept nogil:
    """Whether another thread must act before the reader may cut a frame or end the input."""
    return HANDSHAKE_QUEUED <= state <= GREETING or CHECKING_LOGIN <= state <= AWAITING_BOTH
