#include "worker/apps/bert/data/loader.h"

#include <stdlib.h>

#include "common/base/fifo.h"
#include "common/base/thread.h"

enum {
    BATCHES_AHEAD = 4
};

struct slot {
    struct bert_batch batch;
    enum status status;
    struct error error;
};

struct loader {
    const struct sampler *sampler;
    struct bert_batch taken;
    pthread_t thread;
    bool started;

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    struct fifo expected; /* of ranges; the first `ready` are in the slots from `oldest` on */
    struct slot slots[BATCHES_AHEAD];
    size_t oldest, ready;
    bool closing;
};

static void fill_next(struct loader *loader)
{
    struct sample_range range = *(struct sample_range *)fifo_at(&loader->expected, loader->ready);
    struct slot *slot = &loader->slots[(loader->oldest + loader->ready) % BATCHES_AHEAD];
    pthread_mutex_unlock(&loader->mutex);
    slot->status = sampler_fill(loader->sampler, range, &slot->batch, &slot->error);
    pthread_mutex_lock(&loader->mutex);
    loader->ready++;
    pthread_cond_signal(&loader->changed);
}

static void *fill_ahead(void *argument)
{
    struct loader *loader = argument;
    pthread_mutex_lock(&loader->mutex);
    while (!loader->closing) {
        if (loader->ready < min_u64(loader->expected.count, BATCHES_AHEAD))
            fill_next(loader);
        else
            pthread_cond_wait(&loader->changed, &loader->mutex);
    }
    pthread_mutex_unlock(&loader->mutex);
    return NULL;
}

static enum status start(struct loader *loader, const struct bert_limits *limits,
                         struct error *error)
{
    TRY(bert_batch_init(&loader->taken, limits, error));
    for (size_t i = 0; i < BATCHES_AHEAD; i++)
        TRY(bert_batch_init(&loader->slots[i].batch, limits, error));
    TRY(thread_start(&loader->thread, "bert-loader", fill_ahead, loader, error));
    loader->started = true;
    return STATUS_OK;
}

enum status loader_open(const struct sampler *sampler, const struct bert_limits *limits,
                        struct loader **loader, struct error *error)
{
    *loader = malloc(sizeof **loader);
    if (!*loader)
        return FAIL_MEMORY(error, "the loader");
    **loader = (struct loader){
        .sampler = sampler,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .expected = FIFO_OF(struct sample_range),
    };
    enum status status = start(*loader, limits, error);
    if (status) {
        loader_close(*loader);
        *loader = NULL;
    }
    return status;
}

void loader_close(struct loader *loader)
{
    if (!loader)
        return;
    pthread_mutex_lock(&loader->mutex);
    loader->closing = true;
    pthread_cond_signal(&loader->changed);
    pthread_mutex_unlock(&loader->mutex);
    if (loader->started)
        pthread_join(loader->thread, NULL);
    for (size_t i = 0; i < BATCHES_AHEAD; i++)
        bert_batch_free(&loader->slots[i].batch);
    bert_batch_free(&loader->taken);
    fifo_free(&loader->expected);
    free(loader);
}

/* A range for which there is no memory is merely made later. */
void loader_expect(struct loader *loader, struct sample_range range)
{
    pthread_mutex_lock(&loader->mutex);
    struct sample_range *last = fifo_push(&loader->expected);
    if (last)
        *last = range;
    pthread_cond_signal(&loader->changed);
    pthread_mutex_unlock(&loader->mutex);
}

/* From 1, or 0 if it is not expected. Only the caller's thread changes the queue. */
static size_t place_in_queue(const struct loader *loader, struct sample_range range)
{
    for (size_t i = 0; i < loader->expected.count; i++) {
        const struct sample_range *expected = fifo_at(&loader->expected, i);
        if (expected->first == range.first && expected->count == range.count)
            return i + 1;
    }
    return 0;
}

static enum status take_oldest(struct loader *loader, struct error *error)
{
    pthread_mutex_lock(&loader->mutex);
    while (loader->ready == 0)
        pthread_cond_wait(&loader->changed, &loader->mutex);
    struct slot *slot = &loader->slots[loader->oldest++ % BATCHES_AHEAD];
    struct bert_batch spent = loader->taken;
    loader->taken = slot->batch;
    slot->batch = spent;
    enum status status = slot->status;
    if (status)
        *error = slot->error;
    fifo_pop(&loader->expected);
    loader->ready--;
    pthread_cond_signal(&loader->changed);
    pthread_mutex_unlock(&loader->mutex);
    return status;
}

enum status loader_take(struct loader *loader, struct sample_range range,
                        const struct bert_batch **batch, struct error *error)
{
    *batch = &loader->taken;
    size_t place = place_in_queue(loader, range);
    if (place == 0)
        return sampler_fill(loader->sampler, range, &loader->taken, error);
    while (place-- > 0)
        TRY(take_oldest(loader, error));
    return STATUS_OK;
}
