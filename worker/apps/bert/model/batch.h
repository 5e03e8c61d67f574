/* A micro-batch in host memory: sequences packed end to end, with no padding. The model copies what
 * it needs, so a batch may be refilled as soon as the call that took it has returned. */
#pragma once

#include "common/base/status.h"
#include "worker/apps/bert/model/config.h"

/* The largest micro-batch. */
struct bert_limits {
    int sequences;
    int sequence_length;
    int masked_per_sequence; /* only the batch's total is held to this */
    int split; /* each sequence's room may instead hold up to this many shorter ones; at least 1 */
};

/* A next-sentence label that adds nothing to the loss. */
#define BERT_NO_LABEL (-1)

struct bert_batch {
    int sequence_count;   /* may be 0 */
    int32_t *offsets;     /* sequence s is tokens offsets[s] to offsets[s + 1]; offsets[0] is 0 */
    uint64_t *samples;    /* each sequence's global index, which keys its dropout */
    int32_t *next_labels; /* 0: the second sentence follows; 1: it is random; or BERT_NO_LABEL */

    int32_t *tokens; /* ids, after masking */
    int32_t *types;

    int masked_count;
    int32_t *masked_positions; /* indices into `tokens`, ascending */
    int32_t *masked_labels;    /* the ids to predict there */
};

static inline int bert_batch_tokens(const struct bert_batch *batch)
{
    return batch->offsets[batch->sequence_count];
}

/* Makes an empty batch whose arrays have room for `limits`. */
enum status bert_batch_init(struct bert_batch *batch, const struct bert_limits *limits,
                            struct error *error);

/* Also takes a zeroed batch. */
void bert_batch_free(struct bert_batch *batch);

/* The model does this to every batch that it is given. */
enum status bert_batch_check(const struct bert_batch *batch, const struct bert_config *config,
                             const struct bert_limits *limits, struct error *error);

/* Model FLOPs of a forward and backward pass: the matrix products that the batch needs, with no
 * credit for padding or recomputation. */
double bert_batch_flops(const struct bert_batch *batch, const struct bert_config *config);
