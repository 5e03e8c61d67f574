#include "worker/apps/bert/data/prepare/input/crew.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/thread.h"

/* Feeding waits while more text than this is in work, which bounds the memory. */
#define BYTES_IN_WORK (32 * CHUNK_BYTES)

enum {
    MAX_THREADS = BYTES_IN_WORK / CHUNK_BYTES
};

struct crew {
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

/* The desk's old buffer goes back in exchange. False once no more will come. */
static bool take_chunk(struct crew *crew, struct chunk *chunk, uint64_t *turn)
{
    pthread_mutex_lock(&crew->mutex);
    while (!crew->offered && !crew->finishing)
        pthread_cond_wait(&crew->offer_made, &crew->mutex);
    struct chunk *offered = crew->offered, spent = *chunk;
    if (offered) {
        *chunk = *offered;
        offered->bytes = spent.bytes;
        offered->capacity = spent.capacity;
        offered->size = 0;
        crew->offered = NULL;
        *turn = crew->taken++;
        pthread_cond_signal(&crew->room_made);
    }
    pthread_mutex_unlock(&crew->mutex);
    return offered;
}

/* False if an earlier chunk has failed. */
static bool await_turn(struct crew *crew, uint64_t turn)
{
    pthread_mutex_lock(&crew->mutex);
    while (crew->committed != turn)
        pthread_cond_wait(&crew->turn_passed, &crew->mutex);
    bool sound = !crew->failure.status;
    pthread_mutex_unlock(&crew->mutex);
    return sound;
}

static void pass_turn(struct crew *crew, size_t bytes, const struct error *failure)
{
    pthread_mutex_lock(&crew->mutex);
    if (failure && !crew->failure.status)
        crew->failure = *failure;
    crew->committed++;
    crew->bytes_in_work -= bytes;
    pthread_cond_broadcast(&crew->turn_passed);
    pthread_cond_signal(&crew->room_made);
    pthread_mutex_unlock(&crew->mutex);
}

/* A desk is furnished for its first chunk, and again after a large one. */
static enum status work(const struct crew *crew, struct desk *desk, struct error *error)
{
    if (!desk->result)
        desk->result = calloc(1, crew->task->result_size);
    return desk->result ? crew->task->work(desk, error) : FAIL_MEMORY(error, "a thread's work");
}

static void clear_desk(const struct task *task, struct desk *desk)
{
    chunk_free(&desk->chunk);
    if (desk->result)
        task->free_result(desk->result);
    free(desk->result);
    desk->result = NULL;
}

static void do_chunk(struct crew *crew, struct desk *desk, uint64_t turn)
{
    struct error error;
    size_t bytes = desk->chunk.size;
    enum status status = work(crew, desk, &error);
    if (await_turn(crew, turn) && !status) {
        status = crew->task->commit(desk, &error);
        meter_show(crew->meter, desk->chunk.bytes_done);
    }
    if (chunk_is_large(&desk->chunk))
        clear_desk(crew->task, desk);
    pass_turn(crew, bytes, status ? &error : NULL);
}

static void *run(void *argument)
{
    struct crew *crew = argument;
    struct desk desk = {.owner = crew->task->owner};
    for (uint64_t turn; take_chunk(crew, &desk.chunk, &turn);)
        do_chunk(crew, &desk, turn);
    clear_desk(crew->task, &desk);
    splitter_free(&desk.splitter);
    return NULL;
}

enum status crew_start(const struct task *task, int threads, struct meter *meter,
                       struct crew **started, struct error *error)
{
    struct crew *crew = *started = malloc(sizeof *crew);
    if (!crew)
        return FAIL_MEMORY(error, "the threads");
    *crew = (struct crew){
        .task = task,
        .meter = meter,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .offer_made = PTHREAD_COND_INITIALIZER,
        .room_made = PTHREAD_COND_INITIALIZER,
        .turn_passed = PTHREAD_COND_INITIALIZER,
    };
    for (; crew->thread_count < threads && crew->thread_count < MAX_THREADS; crew->thread_count++)
        TRY(thread_start(&crew->threads[crew->thread_count], "bert-prepare", run, crew, error));
    return STATUS_OK;
}

enum status crew_feed(struct crew *crew, struct chunk *chunk, struct error *error)
{
    pthread_mutex_lock(&crew->mutex);
    crew->offered = chunk;
    crew->bytes_in_work += chunk->size;
    pthread_cond_signal(&crew->offer_made);
    while (crew->offered || crew->bytes_in_work > BYTES_IN_WORK)
        pthread_cond_wait(&crew->room_made, &crew->mutex);
    enum status status = crew->failure.status;
    if (status)
        *error = crew->failure;
    pthread_mutex_unlock(&crew->mutex);
    return status;
}

enum status crew_finish(struct crew *crew, enum status status, struct error *error)
{
    if (!crew)
        return status;
    pthread_mutex_lock(&crew->mutex);
    crew->finishing = true;
    pthread_cond_broadcast(&crew->offer_made);
    pthread_mutex_unlock(&crew->mutex);
    for (int i = 0; i < crew->thread_count; i++)
        pthread_join(crew->threads[i], NULL);
    if (crew->failure.status) {
        *error = crew->failure;
        status = error->status;
    }
    free(crew);
    return status;
}
