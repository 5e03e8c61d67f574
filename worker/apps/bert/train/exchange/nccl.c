/* Sums each bucket of gradients with NCCL's allreduce, beside the rest of the backward pass. */
#include <stdlib.h>

#include "worker/apps/baselines/baseline.h"
#include "worker/apps/bert/train/exchange/exchange.h"

struct nccl {
    struct exchange public;
    struct job *job;
    struct baseline *baseline;
    void *stream;
};

static uint64_t largest_bucket(const struct bert_model *model)
{
    uint64_t count = 0;
    for (int i = 0; i < bert_model_bucket_count(model); i++)
        count = max_u64(count, bert_model_bucket(model, i)->count);
    return count;
}

static enum status nccl_open(const struct exchange_setup *setup, struct exchange **exchange,
                             struct error *error)
{
    const struct bert_backend *backend = setup->backend;
    if (setup->wire == GRADSUM_WIRE_INT8)
        return FAIL(error, STATUS_ARGUMENT, "--comm nccl has no --wire int8; it has bf16 and fp16");
    if (backend->device != BERT_DEVICE_CUDA)
        return FAIL(error, STATUS_ARGUMENT, "--comm nccl needs a GPU, but the model is on %s",
                    backend->description);
    struct nccl *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error, "the gradient exchange");
    *self =
        (struct nccl){.public.ops = &nccl_exchange, .job = setup->job, .stream = backend->stream};
    *exchange = &self->public;
    TRY(baseline_open(setup->job->context, &self->baseline, error));
    if (setup->wire == GRADSUM_WIRE_EXACT)
        return STATUS_OK;
    return baseline_narrow(self->baseline,
                           setup->wire == GRADSUM_WIRE_BF16 ? GRADSUM_BF16 : GRADSUM_F16,
                           largest_bucket(setup->model), error);
}

static enum status nccl_start(struct exchange *exchange, const struct bert_bucket *bucket,
                              int64_t step, struct error *error)
{
    (void)step;
    struct nccl *self = CONTAINER_OF(exchange, struct nccl, public);
    return baseline_start(self->baseline, bucket->gradients, bucket->count, GRADSUM_F32,
                          self->stream, error);
}

/* Sums end in the order of their starts, so bucket 0 is the last. NCCL also lets a sum end, with
 * wrong values, if another rank aborts it; that rank never reaches the barrier. */
static enum status nccl_wait(struct exchange *exchange, int bucket, struct error *error)
{
    if (bucket > 0)
        return STATUS_OK;
    struct nccl *self = CONTAINER_OF(exchange, struct nccl, public);
    TRY(baseline_finish(self->baseline, error));
    return job_barrier(self->job, error);
}

static void nccl_close(struct exchange *exchange)
{
    struct nccl *self = CONTAINER_OF(exchange, struct nccl, public);
    baseline_close(self->baseline);
    free(self);
}

const struct exchange_ops nccl_exchange = {
    .open = nccl_open,
    .start = nccl_start,
    .wait = nccl_wait,
    .close = nccl_close,
};
