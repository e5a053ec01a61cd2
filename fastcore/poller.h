/* Level-triggered readiness: epoll on Linux, poll elsewhere or with -DBUCKETWHEEL_POLL.
 * A poller belongs to one thread. A socket with no interest is not watched at all, since both
 * calls would report its hang-up without end. */
#pragma once
#include <stdlib.h>
#include <unistd.h>

enum { BW_READABLE = 1, BW_WRITABLE = 2, BW_MAX_EVENTS = 256 };

typedef struct {
    void *owner;
    int interest;
    int slot; /* poll only: its place in the arrays. */
} bw_watch;

typedef struct {
    void *owner;
    int ready;
} bw_event;

#if defined(__linux__) && !defined(BUCKETWHEEL_POLL)
#include <sys/epoll.h>

typedef struct {
    int fd;
} bw_poller;

static inline int bw_poller_open(bw_poller *poller) {
    return (poller->fd = epoll_create1(EPOLL_CLOEXEC)) >= 0;
}

static inline void bw_poller_close(bw_poller *poller) { close(poller->fd); }

static inline int bw_poller_set(bw_poller *poller, bw_watch *watch, int fd, int interest) {
    if (interest == watch->interest)
        return 1;
    struct epoll_event event = {
        (interest & BW_READABLE ? EPOLLIN : 0) | (interest & BW_WRITABLE ? EPOLLOUT : 0),
        {.ptr = watch->owner}};
    int operation = !watch->interest ? EPOLL_CTL_ADD : interest ? EPOLL_CTL_MOD : EPOLL_CTL_DEL;
    if (epoll_ctl(poller->fd, operation, fd, &event))
        return 0;
    watch->interest = interest;
    return 1;
}

static inline int bw_poller_wait(bw_poller *poller, bw_event *events, int milliseconds) {
    struct epoll_event found[BW_MAX_EVENTS];
    int count = epoll_wait(poller->fd, found, BW_MAX_EVENTS, milliseconds);
    for (int i = 0; i < count; i++)
        events[i] = (bw_event){found[i].data.ptr,
                               (found[i].events & ~EPOLLOUT ? BW_READABLE : 0) |
                                   (found[i].events & ~EPOLLIN ? BW_WRITABLE : 0)};
    return count < 0 ? 0 : count;
}

#else
#include <errno.h>
#include <poll.h>

/* While some sockets are left out of a blocking call, it blocks for this long at most. */
enum { BW_SLICE_MILLISECONDS = 5 };

typedef struct {
    struct pollfd *fds;
    bw_watch **watches;
    int count, capacity;
    int next; /* Where the last report stopped, so that late slots are not starved. */
} bw_poller;

static inline int bw_poller_open(bw_poller *poller) {
    *poller = (bw_poller){0};
    return 1;
}

static inline void bw_poller_close(bw_poller *poller) {
    free(poller->fds);
    free(poller->watches);
}

static inline int bw_poller_grow(bw_poller *poller) {
    int capacity = 2 * poller->capacity + 64;
    struct pollfd *fds = realloc(poller->fds, capacity * sizeof *fds);
    if (!fds)
        return 0;
    poller->fds = fds;
    bw_watch **watches = realloc(poller->watches, capacity * sizeof *watches);
    if (!watches)
        return 0;
    poller->watches = watches;
    poller->capacity = capacity;
    return 1;
}

static inline int bw_poller_set(bw_poller *poller, bw_watch *watch, int fd, int interest) {
    if (interest == watch->interest)
        return 1;
    if (!watch->interest) {
        if (poller->count == poller->capacity && !bw_poller_grow(poller))
            return 0;
        watch->slot = poller->count++;
        poller->watches[watch->slot] = watch;
    }
    watch->interest = interest;
    if (interest) {
        poller->fds[watch->slot] = (struct pollfd){
            fd, (interest & BW_READABLE ? POLLIN : 0) | (interest & BW_WRITABLE ? POLLOUT : 0), 0};
    } else {
        int last = --poller->count;
        poller->fds[watch->slot] = poller->fds[last];
        poller->watches[watch->slot] = poller->watches[last];
        poller->watches[watch->slot]->slot = watch->slot;
    }
    return 1;
}

/* Set every revents, and return how many poll found ready. It may return before the time is up.
 *
 * poll can refuse a set, as macOS does one of more than 10,240. Then each half is polled by itself,
 * and only the first, which has the reader's wake-ups, may block. A single socket that cannot be
 * polled is reported as ready: it is non-blocking, so trying it is harmless. */
static inline int bw_poll_all(struct pollfd *fds, int count, int milliseconds) {
    int ready = poll(fds, count, milliseconds);
    while (ready < 0 && errno == EINTR)
        ready = poll(fds, count, 0);
    if (ready >= 0 || !count)
        return ready > 0 ? ready : 0;
    if (milliseconds < 0 || milliseconds > BW_SLICE_MILLISECONDS)
        milliseconds = BW_SLICE_MILLISECONDS;
    if (count == 1) {
        fds->revents = fds->events;
        if (milliseconds)
            usleep(1000 * milliseconds); /* In place of poll's wait, or the reader would spin. */
        return 0;
    }
    int half = count / 2;
    ready = bw_poll_all(fds + half, count - half, 0);
    return ready + bw_poll_all(fds, half, ready ? 0 : milliseconds);
}

static inline int bw_poller_wait(bw_poller *poller, bw_event *events, int milliseconds) {
    int count = 0;
    bw_poll_all(poller->fds, poller->count, milliseconds);
    for (int seen = 0; seen < poller->count && count < BW_MAX_EVENTS; seen++) {
        int slot = poller->next = (poller->next + 1) % poller->count;
        short found = poller->fds[slot].revents;
        if (found)
            events[count++] = (bw_event){poller->watches[slot]->owner,
                                         (found & ~POLLOUT ? BW_READABLE : 0) |
                                             (found & ~POLLIN ? BW_WRITABLE : 0)};
    }
    return count;
}
#endif
