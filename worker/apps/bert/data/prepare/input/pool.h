/* Threads that work on chunks side by side and commit their results in the chunks' order, so that
 * neither the outcome nor the first failure depends on how many there are. One thread feeds them.
 */
#pragma once

#include "worker/apps/bert/data/prepare/input/chunk.h"
#include "worker/apps/bert/data/prepare/input/meter.h"
#include "worker/apps/bert/text/splitter.h"

/* A thread's own things. */
struct workspace {
    struct chunk chunk;
    struct splitter splitter; /* starts zeroed */
    void *owner;              /* the task's */
    void *result;             /* starts zeroed, and is kept from chunk to chunk */
};

struct task {
    const char *activity;
    void *owner;
    size_t result_size;
    enum status (*work)(struct workspace *workspace,
                        struct error *error); /* only reads the owner */
    enum status (*commit)(struct workspace *workspace, struct error *error); /* one at a time */
    void (*free_result)(void *result);                                       /* its contents */
};

struct pool;

/* The task and the meter must outlive the pool. Whatever the result, it must be finished. */
enum status pool_start(const struct task *task, int threads, struct meter *meter,
                       struct pool **started, struct error *error);

/* Takes the chunk's lines and leaves it empty. Waits while the pool has enough to do, and fails
 * once an earlier chunk has. */
enum status pool_feed(struct pool *pool, struct chunk *chunk, struct error *error);

/* Waits for every chunk and frees the pool. Returns a chunk's failure, or else `status`. */
enum status pool_finish(struct pool *pool, enum status status, struct error *error);
