/* Sums each bucket of gradients as a named tensor, through gradsum's servers. */
#include <stdlib.h>

#include "worker/apps/bert/train/exchange/exchange.h"

struct push_pull {
    struct exchange public;
    gradsum_context *context;
    gradsum_options options;
    bool fifo;
    int bucket_count;
    gradsum_handle *handles[]; /* for each bucket; NULL unless it is in flight */
};

static enum status push_pull_open(const struct exchange_setup *setup, struct exchange **exchange,
                                  struct error *error)
{
    const struct bert_backend *backend = setup->backend;
    int bucket_count = bert_model_bucket_count(setup->model);
    struct push_pull *self = calloc(1, sizeof *self + bucket_count * sizeof *self->handles);
    if (!self)
        return FAIL_MEMORY(error, "the gradient exchange");
    self->public.ops = &push_pull_exchange;
    self->context = setup->job->context;
    self->fifo = setup->fifo;
    self->bucket_count = bucket_count;
    self->options = (gradsum_options)GRADSUM_OPTIONS_INIT;
    self->options.wire = setup->wire;
    if (backend->device == BERT_DEVICE_CUDA) {
        self->options.memory = GRADSUM_MEMORY_CUDA;
        self->options.stream = backend->stream;
    }
    *exchange = &self->public;
    return STATUS_OK;
}

static enum status push_pull_start(struct exchange *exchange, const struct bert_bucket *bucket,
                                   int64_t step, struct error *error)
{
    struct push_pull *self = CONTAINER_OF(exchange, struct push_pull, public);
    self->options.priority = exchange_priority(bucket, self->fifo);
    self->options.use_count = (uint32_t)(step % UINT32_MAX) + 1;
    return job_check(gradsum_push_pull(self->context, bucket->name, bucket->gradients,
                                       bucket->gradients, bucket->count, GRADSUM_F32, GRADSUM_SUM,
                                       &self->options, &self->handles[bucket->index]),
                     error);
}

static enum status push_pull_wait(struct exchange *exchange, int bucket, struct error *error)
{
    struct push_pull *self = CONTAINER_OF(exchange, struct push_pull, public);
    TRY(job_check(gradsum_stream_wait(self->handles[bucket], self->options.stream), error));
    gradsum_release(self->handles[bucket]);
    self->handles[bucket] = NULL;
    return STATUS_OK;
}

static void push_pull_close(struct exchange *exchange)
{
    struct push_pull *self = CONTAINER_OF(exchange, struct push_pull, public);
    for (int i = 0; i < self->bucket_count; i++)
        gradsum_release(self->handles[i]);
    free(self);
}

const struct exchange_ops push_pull_exchange = {
    .open = push_pull_open,
    .start = push_pull_start,
    .wait = push_pull_wait,
    .close = push_pull_close,
};
