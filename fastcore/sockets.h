/* The socket calls that differ between systems. None blocks. */
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

static inline int bw_would_block(void) {
    return errno == EAGAIN || errno == EWOULDBLOCK || errno == EINTR;
}

static inline ssize_t bw_send(int fd, const char *data, size_t size) {
#ifdef MSG_NOSIGNAL
    return send(fd, data, size, MSG_NOSIGNAL);
#else
    return send(fd, data, size, 0); /* Python ignores SIGPIPE. */
#endif
}

static inline int bw_accept(int listener, struct sockaddr_storage *peer) {
    socklen_t size = sizeof *peer;
    int on = 1;
#ifdef __linux__
    int fd = accept4(listener, (struct sockaddr *)peer, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
#else
    int fd = accept(listener, (struct sockaddr *)peer, &size);
    if (fd >= 0) {
        fcntl(fd, F_SETFL, O_NONBLOCK);
        fcntl(fd, F_SETFD, FD_CLOEXEC);
    }
#endif
    if (fd >= 0)
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    return fd;
}

static inline int bw_getsockname(int fd, struct sockaddr_storage *local) {
    local->ss_family = AF_UNSPEC;
    return getsockname(fd, (struct sockaddr *)local, &(socklen_t){sizeof *local});
}

enum { BW_HOST_BYTES = 64 };

/* Write the host as text, which is empty for no IP address. Returns the port. */
static inline int bw_numeric_address(void *address, char *host) {
    int is_v4 = ((struct sockaddr *)address)->sa_family == AF_INET;
    if (getnameinfo(address, is_v4 ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6), host,
                    BW_HOST_BYTES, NULL, 0, NI_NUMERICHOST))
        return host[0] = 0;
    return ntohs(is_v4 ? ((struct sockaddr_in *)address)->sin_port
                       : ((struct sockaddr_in6 *)address)->sin6_port);
}

/* Bytes that the kernel has received and we have not read. */
static inline int bw_unread(int fd) {
    int count = 0;
    return ioctl(fd, FIONREAD, &count) ? 0 : count;
}

/* Whether a read would return bytes, the end of input or an error. Unlike a read with MSG_PEEK, it
 * leaves an error for the next read to report. */
static inline int bw_is_readable(int fd) {
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) != 0;
}

/* Whether the peer has closed its sending side, even if bytes before that are still unread. */
static inline int bw_peer_has_closed(int fd) {
#ifdef POLLRDHUP
    return poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, 0) > 0;
#else
    return bw_is_readable(fd) && !bw_unread(fd);
#endif
}

/* Shut the socket, so that bytes that arrive later draw a reset and their sender finds out. Linux
 * keeps what has already arrived for us to read. Other systems would drop it, so there only the
 * sending side is shut, and the reset comes with the close. */
static inline void bw_refuse_more_input(int fd) {
#ifdef __linux__
    shutdown(fd, SHUT_RDWR);
#else
    shutdown(fd, SHUT_WR);
#endif
}

/* Bytes that we have sent and the peer's kernel has not acknowledged. */
static inline int bw_unacknowledged(int fd) {
    int count = 0;
#ifdef SO_NWRITE
    socklen_t size = sizeof count;
    return getsockopt(fd, SOL_SOCKET, SO_NWRITE, &count, &size) ? 0 : count;
#else
    return ioctl(fd, TIOCOUTQ, &count) ? 0 : count;
#endif
}

/* Milliseconds since the kernel last received data, read or not. 0 where it does not say. */
static inline unsigned bw_silence(int fd) {
#ifdef __linux__
    struct tcp_info info;
    socklen_t size = sizeof info;
    if (!getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size))
        return info.tcpi_last_data_recv;
#endif
    return 0;
}

/* The kernel's estimate of a round trip to the peer, in seconds. 0 where it does not say. */
static inline double bw_round_trip(int fd) {
#ifdef __linux__
    struct tcp_info info;
    socklen_t size = sizeof info;
    if (!getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size))
        return info.tcpi_rtt / 1e6;
#endif
    return 0;
}

/* The most that one segment carries, taken to be the same in both directions. 0 if unknown. */
static inline int bw_segment_size(int fd) {
    int size = 0;
    return getsockopt(fd, IPPROTO_TCP, TCP_MAXSEG, &size, &(socklen_t){sizeof size}) ? 0 : size;
}

/* Make close() reset the connection, and free what the kernel still holds for it. */
static inline void bw_reset_on_close(int fd) {
    struct linger at_once = {1, 0};
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}
