#include "worker/apps/baselines/queue.h"

#include <stdlib.h>

#include "common/base/clock.h"

struct place {
    char *buffer;
    uint64_t size;
};

struct queue {
    const struct ring_library *library;
    size_t element_size;
    pthread_t thread;
    bool running;

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    uint64_t pushed, summed, popped;
    bool closing;
    struct error failure;

    int count;
    int *order; /* push n gave the index at n modulo `count` */
    struct place places[];
};

static enum status sum_place(const struct queue *queue, const struct place *place,
                             struct error *error)
{
    uint64_t most = RING_PIECE_BYTES / queue->element_size;
    for (uint64_t at = 0; at < place->size; at += most)
        TRY(queue->library->allreduce(place->buffer + at * queue->element_size,
                                      min_u64(place->size - at, most), error));
    return STATUS_OK;
}

static void *run(void *argument)
{
    struct queue *queue = argument;
    pthread_mutex_lock(&queue->mutex);
    while (!queue->closing && !queue->failure.status) {
        if (queue->summed == queue->pushed) {
            pthread_cond_wait(&queue->changed, &queue->mutex);
            continue;
        }
        const struct place *place = &queue->places[queue->order[queue->summed % queue->count]];
        pthread_mutex_unlock(&queue->mutex);
        struct error error;
        enum status status = sum_place(queue, place, &error);
        pthread_mutex_lock(&queue->mutex);
        if (status)
            queue->failure = error;
        else
            queue->summed++;
        pthread_cond_broadcast(&queue->changed);
    }
    pthread_mutex_unlock(&queue->mutex);
    return NULL;
}

enum status queue_open(const struct ring_library *library, const struct bert_model *model,
                       size_t element_size, struct queue **queue, struct error *error)
{
    int count = bert_model_bucket_count(model);
    struct queue *self = *queue = calloc(1, sizeof *self + count * sizeof *self->places);
    if (!self)
        return FAIL_MEMORY(error, "the gradient exchange");
    self->library = library;
    self->element_size = element_size;
    self->count = count;
    pthread_mutex_init(&self->mutex, NULL);
    pthread_cond_init(&self->changed, NULL);
    if (!(self->order = calloc((size_t)count, sizeof *self->order)))
        return FAIL_MEMORY(error, "the gradient exchange");
    for (int i = 0; i < count; i++) {
        uint64_t size = bert_model_bucket(model, i)->count;
        self->places[i] = (struct place){calloc(size, element_size), size};
        if (!self->places[i].buffer)
            return FAIL_MEMORY(error, "a copy of the gradients");
    }
    TRY(thread_start(&self->thread, "allreduce", run, self, error));
    self->running = true;
    return STATUS_OK;
}

void *queue_buffer(struct queue *queue, int index)
{
    return queue->places[index].buffer;
}

void queue_push(struct queue *queue, int index)
{
    pthread_mutex_lock(&queue->mutex);
    queue->order[queue->pushed++ % queue->count] = index;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->mutex);
}

enum status queue_pop(struct queue *queue, struct interrupt interrupt, int *index,
                      struct error *error)
{
    enum status status = STATUS_OK;
    pthread_mutex_lock(&queue->mutex);
    while (!status && queue->summed == queue->popped) {
        if (queue->failure.status)
            status = (*error = queue->failure).status;
        else if (!condition_wait_until(&queue->changed, &queue->mutex,
                                       clock_now() + INTERRUPT_PERIOD))
            status = interrupt_check(interrupt, error);
    }
    if (!status)
        *index = queue->order[queue->popped++ % queue->count];
    pthread_mutex_unlock(&queue->mutex);
    return status;
}

/* False if the thread may be inside the library. */
static bool stop(struct queue *queue)
{
    pthread_mutex_lock(&queue->mutex);
    queue->closing = true;
    bool idle = queue->summed == queue->pushed || queue->failure.status;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->mutex);
    if (idle)
        pthread_join(queue->thread, NULL);
    return idle;
}

void queue_close(struct queue *queue)
{
    if (!queue || (queue->running && !stop(queue)))
        return;
    for (int i = 0; i < queue->count; i++)
        free(queue->places[i].buffer);
    free(queue->order);
    free(queue);
}
