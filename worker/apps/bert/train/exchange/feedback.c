/* Sums each bucket of gradients with error feedback, as a named tensor. A GPU's gradients are coded
 * in host memory.
 *
 * A step works on a copy of the residuals and histories, which replaces them once it is whole. */
#include <stdlib.h>
#include <string.h>

#include "worker/apps/bert/model/ops/ops.h"
#include "worker/apps/bert/train/exchange/exchange.h"

/* The state of all buckets, end to end. */
struct state {
    struct extra *kept;
    float *next;
};

/* Places in those, and in the messages. A residual's is also its bucket's in the model. */
struct place {
    uint64_t residual, history, message;
};

struct part {
    const struct bert_bucket *bucket;
    struct place start, end;
    gradsum_handle *handle; /* NULL unless it is in flight */
};

struct feedback_exchange {
    struct exchange public;
    struct exchange_setup setup;
    struct state residuals, histories;
    float *messages;
    float *staging; /* for any one bucket; NULL on the CPU */
    int part_count;
    struct part parts[];
};

static struct feedback_exchange *self_of(struct exchange *exchange)
{
    return CONTAINER_OF(exchange, struct feedback_exchange, public);
}

static enum status allocate(float **values, uint64_t count, struct error *error)
{
    *values = calloc(count, sizeof **values);
    return *values ? STATUS_OK : FAIL_MEMORY(error, "error feedback");
}

static enum status feedback_open(const struct exchange_setup *setup, struct exchange **exchange,
                                 struct error *error)
{
    int count = bert_model_bucket_count(setup->model);
    struct feedback_exchange *self = calloc(1, sizeof *self + count * sizeof *self->parts);
    if (!self)
        return FAIL_MEMORY(error, "the gradient exchange");
    *self = (struct feedback_exchange){{&feedback_exchange}, *setup, .part_count = count};
    *exchange = &self->public;

    struct place end = {0};
    uint64_t largest = 1;
    for (int i = 0; i < count; i++) {
        const struct bert_bucket *bucket = bert_model_bucket(setup->model, i);
        struct feedback_layout layout =
            feedback_layout_of((enum wire_format)setup->wire, bucket->count);
        struct place start = end;
        end = (struct place){start.residual + bucket->count, start.history + layout.history_count,
                             start.message + layout.message_count};
        self->parts[i] = (struct part){bucket, start, end, NULL};
        largest = max_u64(largest, bucket->count);
    }
    TRY(extras_take(setup->extras, "residuals", end.residual, EXTRA_OWN, &self->residuals.kept,
                    error));
    TRY(extras_take(setup->extras, "histories", end.history, EXTRA_SHARED, &self->histories.kept,
                    error));
    TRY(allocate(&self->residuals.next, end.residual, error));
    TRY(allocate(&self->histories.next, end.history, error));
    TRY(allocate(&self->messages, end.message, error));
    bool on_gpu = setup->backend->device == BERT_DEVICE_CUDA;
    return on_gpu ? allocate(&self->staging, largest, error) : STATUS_OK;
}

static gradsum_feedback feedback_of(const struct feedback_exchange *self, const struct part *part)
{
    return (gradsum_feedback){
        .struct_size = sizeof(gradsum_feedback),
        .wire = self->setup.wire,
        .count = part->bucket->count,
        .residual = self->residuals.next + part->start.residual,
        .history = self->histories.next + part->start.history,
        .message = self->messages + part->start.message,
    };
}

static void copy_kept(const struct state *state, uint64_t start, uint64_t end)
{
    memcpy(state->next + start, state->kept->values + start, (end - start) * sizeof(float));
}

static enum status feedback_start(struct exchange *exchange, const struct bert_bucket *bucket,
                                  int64_t step, struct error *error)
{
    (void)step;
    struct feedback_exchange *self = self_of(exchange);
    struct bert_backend *backend = self->setup.backend;
    struct part *part = &self->parts[bucket->index];
    copy_kept(&self->residuals, part->start.residual, part->end.residual);
    copy_kept(&self->histories, part->start.history, part->end.history);
    if (self->staging)
        TRY(backend->ops->download(backend, self->staging, bucket->gradients,
                                   bucket->count * sizeof(float), error));

    const gradsum_feedback feedback = feedback_of(self, part);
    const float *gradients = self->staging ? self->staging : bucket->gradients;
    gradsum_options options = GRADSUM_OPTIONS_INIT;
    options.priority = exchange_priority(bucket, self->setup.fifo);
    TRY(job_check(gradsum_feedback_encode(&feedback, gradients, &options), error));
    return job_check(gradsum_push_pull(self->setup.job->context, bucket->name, feedback.message,
                                       feedback.message, part->end.message - part->start.message,
                                       GRADSUM_F32, GRADSUM_SUM, &options, &part->handle),
                     error);
}

static enum status feedback_wait(struct exchange *exchange, int bucket, struct error *error)
{
    struct feedback_exchange *self = self_of(exchange);
    struct bert_backend *backend = self->setup.backend;
    struct part *part = &self->parts[bucket];
    TRY(job_check(gradsum_wait(part->handle), error));
    gradsum_release(part->handle);
    part->handle = NULL;

    const gradsum_feedback feedback = feedback_of(self, part);
    float *gradients = self->staging ? self->staging : part->bucket->gradients;
    TRY(job_check(gradsum_feedback_decode(&feedback, gradients), error));
    bert_model_clear_padding(self->setup.model, part->start.residual, gradients, feedback.count);
    if (self->staging)
        backend->ops->upload(backend, part->bucket->gradients, gradients,
                             feedback.count * sizeof(float));
    return STATUS_OK;
}

static void swap(struct state *state)
{
    float *earlier = state->kept->values;
    state->kept->values = state->next;
    state->next = earlier;
}

static void feedback_keep(struct exchange *exchange)
{
    swap(&self_of(exchange)->residuals);
    swap(&self_of(exchange)->histories);
}

static void feedback_close(struct exchange *exchange)
{
    struct feedback_exchange *self = self_of(exchange);
    for (int i = 0; i < self->part_count; i++)
        gradsum_release(self->parts[i].handle);
    free(self->residuals.next);
    free(self->histories.next);
    free(self->messages);
    free(self->staging);
    free(self);
}

const struct exchange_ops feedback_exchange = {
    .open = feedback_open,
    .start = feedback_start,
    .wait = feedback_wait,
    .keep = feedback_keep,
    .close = feedback_close,
};
