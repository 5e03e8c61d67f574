#include "worker/apps/bert/train/modes/fragments.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    ALIGNMENT = 64
};

static enum status allocate(float **values, uint64_t count, struct error *error)
{
    *values = calloc(count, sizeof **values);
    return *values ? STATUS_OK : FAIL_MEMORY(error, "a fragment of the model");
}

enum status fragments_open(struct fragments *fragments, struct extras *extras, struct error *error)
{
    struct fragments *self = fragments;
    uint64_t message_room;
    self->room = round_up(divide_up(self->value_count, self->count), ALIGNMENT);
    TRY(allocate(&self->values, self->room, error));
    TRY(job_check(
        gradsum_feedback_counts(self->wire, self->room, &self->history_room, &message_room),
        error));
    if (self->history_room == 0)
        return STATUS_OK;
    self->feedback = (gradsum_feedback){.struct_size = sizeof self->feedback, .wire = self->wire};
    TRY(extras_take(extras, "fragment_residuals", self->value_count, EXTRA_OWN, &self->residuals,
                    error));
    TRY(extras_take(extras, "fragment_histories", self->count * self->history_room, EXTRA_SHARED,
                    &self->histories, error));
    TRY(allocate(&self->feedback.residual, self->room, error));
    TRY(allocate(&self->feedback.history, self->history_room, error));
    return allocate(&self->feedback.message, message_room, error);
}

void fragments_close(struct fragments *fragments)
{
    gradsum_release(fragments->handle);
    free(fragments->values);
    free(fragments->feedback.residual);
    free(fragments->feedback.history);
    free(fragments->feedback.message);
}

struct fragment fragments_get(const struct fragments *fragments, int index)
{
    uint64_t first = min_u64(index * fragments->room, fragments->value_count);
    return (struct fragment){index, first,
                             min_u64(fragments->room, fragments->value_count - first)};
}

static float *history_of(const struct fragments *self, struct fragment part)
{
    return self->histories->values + part.index * self->history_room;
}

static enum status encode(struct fragments *self, struct fragment part, gradsum_options *options,
                          uint64_t *message_count, struct error *error)
{
    gradsum_feedback *feedback = &self->feedback;
    memcpy(feedback->residual, self->residuals->values + part.first, part.count * sizeof(float));
    memcpy(feedback->history, history_of(self, part), self->history_room * sizeof(float));
    TRY(job_check(gradsum_feedback_counts(self->wire, part.count, &(uint64_t){0}, message_count),
                  error));
    return job_check(gradsum_feedback_encode(feedback, self->values, options), error);
}

/* Named tensors have lanes of their own, so the steps' small sums do not wait behind a fragment. */
enum status fragments_start(struct fragments *fragments, struct fragment part, uint32_t use_count,
                            bool is_last, struct error *error)
{
    struct fragments *self = fragments;
    char name[32];
    snprintf(name, sizeof name, is_last ? "last-fragment.%d" : "fragment.%d", part.index);
    gradsum_options options = GRADSUM_OPTIONS_INIT;
    options.wire = self->residuals ? GRADSUM_WIRE_INT8 : self->wire;
    options.use_count = use_count;
    uint64_t count = part.count;
    self->feedback.count = self->residuals && !is_last ? part.count : 0;
    if (self->feedback.count)
        TRY(encode(self, part, &options, &count, error));
    float *message = self->feedback.count ? self->feedback.message : self->values;
    return job_check(gradsum_push_pull(self->job->context, name, message, message, count,
                                       GRADSUM_F32, GRADSUM_MEAN, &options, &self->handle),
                     error);
}

enum status fragments_await(struct fragments *fragments, struct error *error)
{
    if (!fragments->handle)
        return STATUS_OK;
    TRY(job_check(gradsum_wait(fragments->handle), error));
    gradsum_release(fragments->handle);
    fragments->handle = NULL;
    if (!fragments->feedback.count)
        return STATUS_OK;
    return job_check(gradsum_feedback_decode(&fragments->feedback, fragments->values), error);
}

void fragments_keep(struct fragments *fragments, struct fragment part)
{
    const gradsum_feedback *feedback = &fragments->feedback;
    if (!feedback->count)
        return;
    memcpy(fragments->residuals->values + part.first, feedback->residual,
           part.count * sizeof(float));
    memcpy(history_of(fragments, part), feedback->history, fragments->history_room * sizeof(float));
}
