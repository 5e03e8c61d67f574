/* Sums each bucket of gradients with a baseline's allreduce, beside the rest of the backward pass.
 */
#include "worker/apps/bert/train/exchange/exchange.h"

struct allreduce {
    struct exchange public;
    struct job *job;
    const struct bert_backend *backend;
    struct baseline *baseline;
};

static uint64_t largest_bucket(const struct bert_model *model)
{
    uint64_t count = 0;
    for (int i = 0; i < bert_model_bucket_count(model); i++)
        count = max_u64(count, bert_model_bucket(model, i)->count);
    return count;
}

static enum status check_device(const struct exchange_setup *setup, struct error *error)
{
    const struct bert_backend *backend = setup->backend;
    bool on_gpu = backend->device == BERT_DEVICE_CUDA;
    if (on_gpu == baseline_is_for_gpus(setup->comm))
        return STATUS_OK;
    return FAIL(error, STATUS_ARGUMENT, "--comm %s needs %s, but the model is on %s%s",
                comm_names[setup->comm], on_gpu ? "--device cpu" : "a GPU", backend->description,
                on_gpu ? "; there, use --comm nccl" : "");
}

static enum status allreduce_open(const struct exchange_setup *setup, struct exchange **exchange,
                                  struct error *error)
{
    TRY(check_device(setup, error));
    struct allreduce *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error, "the gradient exchange");
    *self = (struct allreduce){{&allreduce_exchange}, setup->job, setup->backend, NULL};
    *exchange = &self->public;
    struct baseline_setup baseline = {
        .kind = setup->comm,
        .job = setup->job->context,
        .dtype = DTYPE_F32,
        .wire = (enum wire_format)setup->wire,
        .most_count = largest_bucket(setup->model),
        .most_started = bert_model_bucket_count(setup->model),
    };
    return baseline_open(&baseline, &self->baseline, error);
}

static enum status allreduce_start(struct exchange *exchange, const struct bert_bucket *bucket,
                                   int64_t step, struct error *error)
{
    (void)step;
    struct allreduce *self = CONTAINER_OF(exchange, struct allreduce, public);
    return baseline_start(self->baseline, bucket->gradients, bucket->count, self->backend->stream,
                          error);
}

/* Sums end in the order of their starts, so bucket 0 is the last. NCCL also lets a sum end, with
 * wrong values, if another rank aborts it; that rank never reaches the barrier. */
static enum status allreduce_wait(struct exchange *exchange, int bucket, struct error *error)
{
    if (bucket > 0)
        return STATUS_OK;
    struct allreduce *self = CONTAINER_OF(exchange, struct allreduce, public);
    TRY(baseline_finish(self->baseline, error));
    return self->backend->device == BERT_DEVICE_CUDA ? job_barrier(self->job, error) : STATUS_OK;
}

static void allreduce_close(struct exchange *exchange)
{
    struct allreduce *self = CONTAINER_OF(exchange, struct allreduce, public);
    baseline_close(self->baseline);
    free(self);
}

const struct exchange_ops allreduce_exchange = {
    .open = allreduce_open,
    .start = allreduce_start,
    .wait = allreduce_wait,
    .close = allreduce_close,
};
