/* The calls that only a client needs. Every connection goes to 127.0.0.1. */
#pragma once
#include <arpa/inet.h>
#include <poll.h>

#include "native.h"
#include "poller.h"
#include "sockets.h"

/* Start to connect, from the address `source` unless that is 0. Returns the socket, which is
   writable once it is connected, or -1. */
static inline int bw_dial(int port, uint32_t source) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    struct sockaddr_in local = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(source)};
    int on = 1, fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0)
        return -1;
    fcntl(fd, F_SETFL, O_NONBLOCK);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if ((source && bind(fd, (struct sockaddr *)&local, sizeof local)) ||
        (connect(fd, (struct sockaddr *)&address, sizeof address) && errno != EINPROGRESS)) {
        int error = errno;
        close(fd);
        errno = error;
        return -1;
    }
    return fd;
}

static inline int bw_dial_error(int fd) {
    int error = 0;
    socklen_t size = sizeof error;
    return getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size) ? errno : error;
}

/* A poller waits whole milliseconds, and being late for an arrival would count as latency. */
static inline int bw_wait_exactly(bw_poller *poller, bw_event *events, int64_t nanoseconds) {
#if defined(__linux__) && !defined(BUCKETWHEEL_POLL)
    struct pollfd any = {poller->fd, POLLIN, 0};
    struct timespec wait = {nanoseconds / 1000000000, nanoseconds % 1000000000};
    if (nanoseconds > 0 && ppoll(&any, 1, &wait, NULL) <= 0)
        return 0;
    return bw_poller_wait(poller, events, 0);
#else
    return bw_poller_wait(poller, events, nanoseconds > 0 ? nanoseconds / 1000000 : 0);
#endif
}

/* Linux lets this thread's timers run 50 microseconds late, unless asked. 0 is its default. */
static inline void bw_timer_slack(long nanoseconds) {
#ifdef __linux__
    prctl(PR_SET_TIMERSLACK, nanoseconds, 0L, 0L, 0L);
#endif
}
