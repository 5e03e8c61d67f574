#include "worker/apps/baselines/queue.h"

#include "common/base/clock.h"
#include "common/sum/sum.h"

/* The most in one allreduce. */
#define PIECE_BYTES (64 * MIB)

struct slot {
    float *tensor;
    uint64_t count;
    char *copy; /* kept, since each step pushes the same sizes */
};

struct queue {
    const struct baseline_module *module;
    enum wire_format wire;
    pthread_t thread;
    bool running;

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    uint64_t pushed, summed, popped;
    bool closing;
    struct error failure;

    int capacity;
    struct slot slots[]; /* push n is at n modulo `capacity` */
};

static void convert(void *output, enum wire_format to, const void *input, enum wire_format from,
                    size_t count)
{
    sum_run(&(struct sum_task){.output = output,
                               .inputs = &input,
                               .input_count = 1,
                               .count = count,
                               .dtype = DTYPE_F32,
                               .reduction = REDUCE_SUM,
                               .input_wire = from,
                               .output_wire = to});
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
        const struct slot *slot = &queue->slots[queue->summed % queue->capacity];
        pthread_mutex_unlock(&queue->mutex);
        struct error error;
        enum status status = module_allreduce(queue->module, slot->copy, slot->count,
                                              wire_codec(queue->wire)->dtype, PIECE_BYTES, &error);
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

enum status queue_open(const struct baseline_module *module, enum wire_format wire, int capacity,
                       struct queue **queue, struct error *error)
{
    struct queue *self = *queue = calloc(1, sizeof *self + capacity * sizeof *self->slots);
    if (!self)
        return FAIL_MEMORY(error, "the baseline");
    self->module = module;
    self->wire = wire;
    self->capacity = capacity;
    pthread_mutex_init(&self->mutex, NULL);
    condition_init(&self->changed);
    TRY(thread_start(&self->thread, "allreduce", run, self, error));
    self->running = true;
    return STATUS_OK;
}

enum status queue_push(struct queue *queue, float *tensor, uint64_t count, struct error *error)
{
    struct slot *slot = &queue->slots[queue->pushed % queue->capacity];
    char *copy = realloc(slot->copy, max_u64(wire_bytes(queue->wire, DTYPE_F32, count), 1));
    if (!copy)
        return FAIL_MEMORY(error, "a copy of the gradients");
    *slot = (struct slot){tensor, count, copy};
    convert(copy, queue->wire, tensor, WIRE_EXACT, count);
    pthread_mutex_lock(&queue->mutex);
    queue->pushed++;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->mutex);
    return STATUS_OK;
}

bool queue_is_empty(const struct queue *queue)
{
    return queue->popped == queue->pushed;
}

static enum status await_sum(struct queue *queue, struct interrupt interrupt, struct error *error)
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
    pthread_mutex_unlock(&queue->mutex);
    return status;
}

enum status queue_pop(struct queue *queue, struct interrupt interrupt, struct error *error)
{
    TRY(await_sum(queue, interrupt, error));
    const struct slot *slot = &queue->slots[queue->popped++ % queue->capacity];
    convert(slot->tensor, WIRE_EXACT, slot->copy, queue->wire, slot->count);
    return STATUS_OK;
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
    for (int i = 0; i < queue->capacity; i++)
        free(queue->slots[i].copy);
    free(queue);
}
