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
    int segment_size "bw_segment_size" (int fd)
    void reset_on_close "bw_reset_on_close" (int fd)
