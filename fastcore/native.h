/* What Cython cannot spell: C11 atomics, clocks, and how threads wait on each system. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>
#ifdef __linux__
#include <sys/prctl.h>
#endif

typedef _Atomic int64_t bw_atomic;

/* Sequentially consistent. Signed atomics wrap around, by the C standard. */
#define bw_load(cell) atomic_load(cell)
#define bw_store(cell, value) atomic_store(cell, value)
#define bw_exchange(cell, value) atomic_exchange(cell, value)
#define bw_fetch_add(cell, amount) atomic_fetch_add(cell, amount)
#define bw_fetch_or(cell, bits) atomic_fetch_or(cell, bits)
#define bw_compare_swap(cell, expected, value) atomic_compare_exchange_strong(cell, expected, value)

/* Relaxed: for counters and hints, on which no other memory depends. */
#define bw_peek(cell) atomic_load_explicit(cell, memory_order_relaxed)
#define bw_poke(cell, value) atomic_store_explicit(cell, value, memory_order_relaxed)
#define bw_tally(cell, amount) ((void)atomic_fetch_add_explicit(cell, amount, memory_order_relaxed))

#define bw_now() bw_read_clock(CLOCK_MONOTONIC)
#define bw_cpu_time() bw_read_clock(CLOCK_PROCESS_CPUTIME_ID)

static inline int64_t bw_read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static inline void bw_cond_init(pthread_cond_t *cond) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
#ifndef __APPLE__
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
#endif
    pthread_cond_init(cond, &attributes);
    pthread_condattr_destroy(&attributes);
}

/* Returns 0 once the deadline has passed. Like any such wait, it may return early. */
static inline int bw_cond_wait(pthread_cond_t *cond, pthread_mutex_t *mutex, int64_t deadline) {
    if (deadline == INT64_MAX)
        return pthread_cond_wait(cond, mutex) == 0;
#ifdef __APPLE__
    int64_t left = deadline - bw_now();
    struct timespec wait = {left / 1000000000, left % 1000000000};
    return left > 0 && pthread_cond_timedwait_relative_np(cond, mutex, &wait) == 0;
#else
    struct timespec until = {deadline / 1000000000, deadline % 1000000000};
    return pthread_cond_timedwait(cond, mutex, &until) == 0;
#endif
}

/* Since Linux 6.16 a process's waiting threads share a small hash table, sized by the number of
 * cores, and every wake-up walks a chain of it. Older kernels refuse the call and do not need it. */
static inline void bw_expect_many_waiters(void) {
#ifdef __linux__
    enum { FUTEX_HASH = 78, SET_SLOTS = 1, GET_SLOTS = 2, SLOTS = 16384 };
    int slots = prctl(FUTEX_HASH, GET_SLOTS, 0L, 0L, 0L);
    if (slots > 0 && slots < SLOTS)
        prctl(FUTEX_HASH, SET_SLOTS, (long)SLOTS, 0L, 0L);
#endif
}

static inline void bw_name_thread(const char *name) {
#if defined(__linux__)
    prctl(PR_SET_NAME, name, 0L, 0L, 0L);
#elif defined(__APPLE__)
    pthread_setname_np(name);
#endif
}
