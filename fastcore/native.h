/* What Cython cannot spell: C11 atomics, and the clock that condition variables wait on. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

typedef _Atomic int64_t bw_atomic;

/* Sequentially consistent. Signed atomics wrap around, by the C standard. */
#define bw_load(cell) atomic_load(cell)
#define bw_store(cell, value) atomic_store(cell, value)
#define bw_exchange(cell, value) atomic_exchange(cell, value)
#define bw_fetch_add(cell, amount) atomic_fetch_add(cell, amount)
#define bw_fetch_or(cell, bits) atomic_fetch_or(cell, bits)
#define bw_compare_swap(cell, expected, value) atomic_compare_exchange_weak(cell, expected, value)

/* Relaxed: for counters and hints, on which no other memory depends. */
#define bw_peek(cell) atomic_load_explicit(cell, memory_order_relaxed)
#define bw_poke(cell, value) atomic_store_explicit(cell, value, memory_order_relaxed)
#define bw_tally(cell, amount) ((void)atomic_fetch_add_explicit(cell, amount, memory_order_relaxed))

static inline int64_t bw_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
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
