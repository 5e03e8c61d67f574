#include "worker/apps/bench/coder.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "proto/wire.h"
#include "worker/lib/job_check.h"

enum {
    STRETCH_COUNT = 16 * BLOCK_COUNT
};

void coder_clear(struct coder *coder)
{
    for (uint64_t i = 0; i < coder->part_count; i++)
        free(coder->parts[i].sent);
    free(coder->parts);
    *coder = (struct coder){0};
}

/* A part's arrays lie end to end. */
static enum status add_part(struct coder *coder, const struct tensor *part, struct error *error)
{
    uint64_t history_count, count;
    TRY(job_check(gradsum_feedback_counts(part->wire, part->count, &history_count, &count), error));
    struct coded_part *parts = reallocarray(coder->parts, coder->part_count + 1, sizeof *parts);
    if (!parts)
        return FAIL_MEMORY(error, "error feedback");
    coder->parts = parts;
    float *sent = calloc(2 * count + part->count + history_count, sizeof(float));
    if (!sent)
        return FAIL_MEMORY(error, "error feedback");
    float *summed = sent + count, *residual = summed + count, *history = residual + part->count;
    const gradsum_feedback feedback = {sizeof feedback, part->wire, part->count,
                                       residual,        history,    NULL};
    parts[coder->part_count++] = (struct coded_part){feedback, part->data, sent, summed, count};
    return STATUS_OK;
}

enum status coder_encode(struct coder *coder, const struct tensor *part, gradsum_options *options,
                         const struct coded_part **coded, struct error *error)
{
    if (coder->parts_sent == coder->part_count)
        TRY(add_part(coder, part, error));
    struct coded_part *next = &coder->parts[coder->parts_sent++];
    *coded = next;
    next->feedback.message = next->sent;
    return job_check(gradsum_feedback_encode(&next->feedback, next->tensor, options), error);
}

enum status coder_decode_all(struct coder *coder, struct error *error)
{
    for (uint64_t i = 0; i < coder->parts_sent; i++) {
        struct coded_part *part = &coder->parts[i];
        part->feedback.message = part->summed;
        TRY(job_check(gradsum_feedback_decode(&part->feedback, part->tensor), error));
    }
    coder->parts_sent = 0;
    return STATUS_OK;
}

/* The sum of messages is rounded, with onebit coarsely. But that error is no longer than a few
 * times the sum, and nearly orthogonal to it: the limit is eight deviations. */
static bool is_near(const float *found, const float *exact, uint64_t count)
{
    double length = 0, along = 0, error = 0;
    for (uint64_t i = 0; i < count; i++) {
        double gap = (double)found[i] - exact[i];
        length += (double)exact[i] * exact[i];
        along += gap * exact[i];
        error += gap * gap;
    }
    return error <= 6 * length &&
           fabs(along) <= 0.75 * length / sqrt((double)divide_up(count, BLOCK_COUNT));
}

static bool is_part_right(const struct coded_part *part, const float *exact, int rank)
{
    uint64_t count = part->message_count, at = 0;
    while (at < count && is_near(part->summed + at, exact + at, min_u64(count - at, STRETCH_COUNT)))
        at += STRETCH_COUNT;
    if (at < count)
        log_error("rank %d got a wrong sum in a message's %d elements from %" PRIu64 " on", rank,
                  STRETCH_COUNT, at);
    return at >= count;
}

enum status coder_check(struct coder *coder, gradsum_context *job, bool *is_right,
                        struct error *error)
{
    *is_right = true;
    for (uint64_t i = 0; i < coder->part_count; i++) {
        const struct coded_part *part = &coder->parts[i];
        TRY(job_check(gradsum_allreduce(job, part->sent, part->sent, part->message_count,
                                        GRADSUM_F32, GRADSUM_SUM, NULL, NULL),
                      error));
        *is_right = *is_right && is_part_right(part, part->sent, gradsum_rank(job));
    }
    return STATUS_OK;
}
