/* Starting a thread on the memory of one that has ended.
 *
 * Most of the cost of a short thread is in mapping and unmapping memory, because each unmapping
 * interrupts the other cores. A thread has two such blocks: its C stack, of which glibc keeps only
 * a few for reuse, and Python's block for its frames, of which Python keeps none. */
#pragma once
#include <Python.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { BW_KEPT = 64, BW_FRAME_BLOCK_BYTES = 16 << 10 };

typedef struct {
    pthread_t thread;
    char *memory; /* A guard, and then the stack. */
    size_t size;
    void (*run)(void *);
    void *argument;
} bw_stack;

static pthread_mutex_t bw_kept_mutex = PTHREAD_MUTEX_INITIALIZER; /* Guards what is kept. */
static void *bw_frame_blocks[BW_KEPT];
static int bw_frame_block_count;
static bw_stack *bw_ended[BW_KEPT]; /* A ring, of threads that are ending and not yet joined. */
static int bw_oldest_ended, bw_ended_count;
static PyObjectArenaAllocator bw_python_arenas;

static void bw_lock_kept(void) { pthread_mutex_lock(&bw_kept_mutex); }
static void bw_unlock_kept(void) { pthread_mutex_unlock(&bw_kept_mutex); }

static void *bw_allocate_arena(void *context, size_t size) {
    bw_lock_kept();
    int is_kept = size == BW_FRAME_BLOCK_BYTES && bw_frame_block_count;
    void *block = is_kept ? bw_frame_blocks[--bw_frame_block_count] : NULL;
    bw_unlock_kept();
    return is_kept ? block : bw_python_arenas.alloc(context, size);
}

static void bw_free_arena(void *context, void *block, size_t size) {
    bw_lock_kept();
    int is_kept = size == BW_FRAME_BLOCK_BYTES && bw_frame_block_count < BW_KEPT;
    if (is_kept)
        bw_frame_blocks[bw_frame_block_count++] = block;
    bw_unlock_kept();
    if (!is_kept)
        bw_python_arenas.free(context, block, size);
}

static void bw_forget_ended(void) { /* A forked child has no such threads to join. */
    bw_ended_count = 0;
    bw_unlock_kept();
}

static void bw_keep_memory(void) {
    pthread_atfork(bw_lock_kept, bw_unlock_kept, bw_forget_ended);
    PyObject_GetArenaAllocator(&bw_python_arenas);
    PyObject_SetArenaAllocator(
        &(PyObjectArenaAllocator){bw_python_arenas.ctx, bw_allocate_arena, bw_free_arena});
}

static bw_stack *bw_pop_ended(void) { /* With the lock held. */
    if (!bw_ended_count)
        return NULL;
    bw_stack *stack = bw_ended[bw_oldest_ended];
    bw_oldest_ended = (bw_oldest_ended + 1) % BW_KEPT;
    bw_ended_count--;
    return stack;
}

static void bw_unmap(bw_stack *stack) {
    munmap(stack->memory, stack->size);
    free(stack);
}

/* Call it without the GIL, which the last steps of an ending thread may need. */
static void bw_join_ended(void) {
    for (;;) {
        bw_lock_kept();
        bw_stack *stack = bw_pop_ended();
        bw_unlock_kept();
        if (!stack)
            return;
        pthread_join(stack->thread, NULL);
        bw_unmap(stack);
    }
}

#ifdef __GLIBC__
enum { BW_GUARD_BYTES = 64 << 10 }; /* A whole number of pages on every processor. */

static void *bw_run_on_stack(void *own) {
    bw_stack *stack = own;
    stack->run(stack->argument);
    bw_lock_kept();
    stack->thread = pthread_self();
    bw_stack *surplus = bw_ended_count == BW_KEPT ? bw_pop_ended() : NULL;
    bw_ended[(bw_oldest_ended + bw_ended_count++) % BW_KEPT] = stack;
    bw_unlock_kept();
    if (surplus) {
        pthread_join(surplus->thread, NULL);
        bw_unmap(surplus);
    }
    return NULL;
}

static bw_stack *bw_get_stack(size_t size) {
    bw_lock_kept();
    int has_gone = bw_ended_count && !pthread_tryjoin_np(bw_ended[bw_oldest_ended]->thread, NULL);
    bw_stack *stack = has_gone ? bw_pop_ended() : NULL;
    bw_unlock_kept();
    if (stack && stack->size == size)
        return stack;
    if (stack)
        bw_unmap(stack);
    if (!(stack = malloc(sizeof *stack)))
        return NULL;
    stack->size = size;
    stack->memory = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (stack->memory == MAP_FAILED) {
        free(stack);
        return NULL;
    }
    if (mprotect(stack->memory + BW_GUARD_BYTES, size - BW_GUARD_BYTES, PROT_READ | PROT_WRITE)) {
        bw_unmap(stack);
        return NULL;
    }
    return stack;
}

/* Returns whether it has started. Its stack is as large as that of any other Python thread. */
static int bw_start_thread(void (*run)(void *), void *argument) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    size_t size = PyThread_get_stacksize();
    if (!size)
        pthread_attr_getstacksize(&attributes, &size);
    bw_stack *stack = bw_get_stack(BW_GUARD_BYTES + size);
    int has_started = 0;
    if (stack) {
        stack->run = run;
        stack->argument = argument;
        has_started = !pthread_attr_setstack(&attributes, stack->memory + BW_GUARD_BYTES, size) &&
                      !pthread_create(&thread, &attributes, bw_run_on_stack, stack);
        if (!has_started)
            bw_unmap(stack);
    }
    pthread_attr_destroy(&attributes);
    return has_started;
}
#else
static int bw_start_thread(void (*run)(void *), void *argument) {
    return PyThread_start_new_thread(run, argument) != PYTHREAD_INVALID_THREAD_ID;
}
#endif
