/* Threads that work on chunks side by side and commit their results in the chunks' order, so that
 * neither the outcome nor the first failure depends on how many there are. One thread feeds them.
 */
#pragma once

#include "worker/apps/bert/data/prepare/input/chunk.h"
#include "worker/apps/bert/data/prepare/input/meter.h"
#include "worker/apps/bert/text/words.h"

/* A thread's own things. */
struct desk {
    struct chunk chunk;
    struct splitter splitter; /* starts zeroed */
    void *owner;              /* the task's */
    void *result;             /* starts zeroed, and is kept from chunk to chunk */
};

struct task {
    const char *activity;
    void *owner;
    size_t result_size;
    enum status (*work)(struct desk *desk, struct error *error);   /* must not change the owner */
    enum status (*commit)(struct desk *desk, struct error *error); /* one at a time */
    void (*free_result)(void *result);                             /* its contents */
};

struct crew;

/* The task and the meter must outlive the crew. Whatever the result, it must be finished. */
enum status crew_start(const struct task *task, int threads, struct meter *meter,
                       struct crew **started, struct error *error);

/* Takes the chunk's lines and leaves it empty. Waits while the crew has enough to do, and fails
 * once an earlier chunk has. */
enum status crew_feed(struct crew *crew, struct chunk *chunk, struct error *error);

/* Waits for every chunk and frees the crew. Returns a chunk's failure, or else `status`. */
enum status crew_finish(struct crew *crew, enum status status, struct error *error);
