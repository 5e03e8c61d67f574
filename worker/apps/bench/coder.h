/* Error feedback for the bench's tensor, in host memory. A round may send it in several parts, and
 * every round of one size sends the same parts in the same order. */
#pragma once

#include "common/base/status.h"
#include "worker/apps/bench/tensor.h"

struct coded_part {
    gradsum_feedback feedback;
    float *tensor;
    float *sent, *summed; /* this rank's message, and all ranks' */
    uint64_t message_count;
};

/* Starts zeroed, and is so again after coder_clear(). */
struct coder {
    struct coded_part *parts;
    uint64_t part_count, parts_sent;
};

void coder_clear(struct coder *coder);

/* A round calls these three in turn. After the first, the caller sums the part's message with
 * `options`. `*coded` lasts until the next call. */
enum status coder_encode(struct coder *coder, const struct tensor *part, gradsum_options *options,
                         const struct coded_part **coded, struct error *error);
enum status coder_decode_all(struct coder *coder, struct error *error);

/* Compares the messages' sums with exact ones. It logs the first wrong stretch. */
enum status coder_check(struct coder *coder, gradsum_context *job, bool *is_right,
                        struct error *error);
