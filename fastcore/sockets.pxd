cdef extern from "sockets.h" nogil:
    cdef struct sockaddr_storage:
        int ss_family

    const int MSG_PEEK
    const int SHUT_WR
    Py_ssize_t recv(int fd, void* data, size_t size, int flags)
    int shutdown(int fd, int how)

    bint would_block "bw_would_block" ()
    Py_ssize_t send "bw_send" (int fd, const char* data, size_t size)
    int accept "bw_accept" (int listener, sockaddr_storage* peer)
    int unread "bw_unread" (int fd)
    bint is_readable "bw_is_readable" (int fd)
    bint peer_has_closed "bw_peer_has_closed" (int fd)
    void refuse_more_input "bw_refuse_more_input" (int fd)
    int unacknowledged "bw_unacknowledged" (int fd)
    unsigned silence "bw_silence" (int fd)
    double round_trip "bw_round_trip" (int fd)
    int segment_size "bw_segment_size" (int fd)
    void reset_on_close "bw_reset_on_close" (int fd)
    int getsockname "bw_getsockname" (int fd, sockaddr_storage* local)
    int numeric_address "bw_numeric_address" (void* address, char* host)
    enum:
        HOST_BYTES "BW_HOST_BYTES"


cdef extern from "datagrams.h" nogil:
    enum:
        DATAGRAMS_A_CALL "BW_DATAGRAMS_A_CALL"
    ctypedef struct Address "bw_address":
        pass
    ctypedef struct Route "bw_route":
        Address peer, local
    ctypedef struct Datagram "bw_datagram":
        Route route
        size_t size
        char* data

    void ask_for_local_addresses "bw_ask_for_local_addresses" (int fd, int family)
    int receive_datagrams "bw_receive_datagrams" (int fd, Datagram* datagrams)
    bint send_datagram "bw_send_datagram" (int fd, Route* route, char* data, size_t size)
