#include "worker/apps/bert/data/prepare/input/pool.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/thread.h"

/* Feeding waits while more text than this is in work, which bounds the memory. */
#define BYTES_IN_WORK (32 * CHUNK_BYTES)

enum {
    MAX_THREADS = BYTES_IN_WORK / CHUNK_BYTES
};

struct pool {
    const struct task *task;
    struct meter *meter;
    pthread_t threads[MAX_THREADS];
    int thread_count;

    pthread_mutex_t mutex;
    pthread_cond_t offer_made, room_made, turn_passed;
    struct chunk *offered;
    uint64_t taken, committed; /* chunks */
    size_t bytes_in_work;
    bool finishing;
    struct error failure; /* the first */
};

/* The workspace's old buffer goes back in exchange. False once no more will come. */
static bool take_chunk(struct pool *pool, struct chunk *chunk, uint64_t *turn)
{
    pthread_mutex_lock(&pool->mutex);
    while (!pool->offered && !pool->finishing)
        pthread_cond_wait(&pool->offer_made, &pool->mutex);
    struct chunk *offered = pool->offered, spent = *chunk;
    if (offered) {
        *chunk = *offered;
        offered->bytes = spent.bytes;
        offered->capacity = spent.capacity;
        offered->size = 0;
        pool->offered = NULL;
        *turn = pool->taken++;
        pthread_cond_signal(&pool->room_made);
    }
    pthread_mutex_unlock(&pool->mutex);
    return offered;
}

/* False if an earlier chunk has failed. */
static bool await_turn(struct pool *pool, uint64_t turn)
{
    pthread_mutex_lock(&pool->mutex);
    while (pool->committed != turn)
        pthread_cond_wait(&pool->turn_passed, &pool->mutex);
    bool sound = !pool->failure.status;
    pthread_mutex_unlock(&pool->mutex);
    return sound;
}

static void pass_turn(struct pool *pool, size_t bytes, const struct error *failure)
{
    pthread_mutex_lock(&pool->mutex);
    if (failure && !pool->failure.status)
        pool->failure = *failure;
    pool->committed++;
    pool->bytes_in_work -= bytes;
    pthread_cond_broadcast(&pool->turn_passed);
    pthread_cond_signal(&pool->room_made);
    pthread_mutex_unlock(&pool->mutex);
}

/* A workspace is set up for its first chunk, and again after a large one. */
static enum status work(const struct pool *pool, struct workspace *workspace, struct error *error)
{
    if (!workspace->result)
        workspace->result = calloc(1, pool->task->result_size);
    return workspace->result ? pool->task->work(workspace, error)
                             : FAIL_MEMORY(error, "a thread's work");
}

static void clear_workspace(const struct task *task, struct workspace *workspace)
{
    chunk_free(&workspace->chunk);
    if (workspace->result)
        task->free_result(workspace->result);
    free(workspace->result);
    workspace->result = NULL;
}

static void do_chunk(struct pool *pool, struct workspace *workspace, uint64_t turn)
{
    struct error error;
    size_t bytes = workspace->chunk.size;
    enum status status = work(pool, workspace, &error);
    if (await_turn(pool, turn) && !status) {
        status = pool->task->commit(workspace, &error);
        meter_show(pool->meter, workspace->chunk.bytes_done);
    }
    if (chunk_is_large(&workspace->chunk))
        clear_workspace(pool->task, workspace);
    pass_turn(pool, bytes, status ? &error : NULL);
}

static void *run(void *argument)
{
    struct pool *pool = argument;
    struct workspace workspace = {.owner = pool->task->owner};
    for (uint64_t turn; take_chunk(pool, &workspace.chunk, &turn);)
        do_chunk(pool, &workspace, turn);
    clear_workspace(pool->task, &workspace);
    splitter_free(&workspace.splitter);
    return NULL;
}

enum status pool_start(const struct task *task, int threads, struct meter *meter,
                       struct pool **started, struct error *error)
{
    struct pool *pool = *started = malloc(sizeof *pool);
    if (!pool)
        return FAIL_MEMORY(error, "the threads");
    *pool = (struct pool){
        .task = task,
        .meter = meter,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .offer_made = PTHREAD_COND_INITIALIZER,
        .room_made = PTHREAD_COND_INITIALIZER,
        .turn_passed = PTHREAD_COND_INITIALIZER,
    };
    for (; pool->thread_count < threads && pool->thread_count < MAX_THREADS; pool->thread_count++)
        TRY(thread_start(&pool->threads[pool->thread_count], "bert-prepare", run, pool, error));
    return STATUS_OK;
}

enum status pool_feed(struct pool *pool, struct chunk *chunk, struct error *error)
{
    pthread_mutex_lock(&pool->mutex);
    pool->offered = chunk;
    pool->bytes_in_work += chunk->size;
    pthread_cond_signal(&pool->offer_made);
    while (pool->offered || pool->bytes_in_work > BYTES_IN_WORK)
        pthread_cond_wait(&pool->room_made, &pool->mutex);
    enum status status = pool->failure.status;
    if (status)
        *error = pool->failure;
    pthread_mutex_unlock(&pool->mutex);
    return status;
}

enum status pool_finish(struct pool *pool, enum status status, struct error *error)
{
    if (!pool)
        return status;
    pthread_mutex_lock(&pool->mutex);
    pool->finishing = true;
    pthread_cond_broadcast(&pool->offer_made);
    pthread_mutex_unlock(&pool->mutex);
    for (int i = 0; i < pool->thread_count; i++)
        pthread_join(pool->threads[i], NULL);
    if (pool->failure.status) {
        *error = pool->failure;
        status = error->status;
    }
    free(pool);
    return status;
}
