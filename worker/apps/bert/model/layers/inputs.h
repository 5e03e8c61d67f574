/* A batch as the layers read it: with positions, dropout keys and groupings worked out on the host,
 * and copied to the back end in one piece.
 *
 * For a back end that uses graphs, a training batch is padded to one of a few shapes. The padding
 * is sequences without labels, whose gradients are zeros, and then empty ones. */
#pragma once

#include "worker/apps/bert/model/ops/ops.h"

struct inputs {
    int sequences, masked, next_labelled;
    int segments, tokens, longest; /* with the padding; a segment is a sequence of either kind */

    /* In the back end's memory. */
    const int32_t *offsets;
    const int32_t *ids[TABLE_COUNT];
    const uint32_t *token_keys;
    const int32_t *masked_positions, *masked_labels, *next_labels;
    struct grouping groupings[TABLE_COUNT]; /* only in training */
};

/* The owner provides two buffers of input_words(), and one of input_id_count(). */
struct input_buffers {
    int32_t *host, *device;
    int32_t *id_counts;
};

uint64_t input_words(const struct bert_limits *limits);
int input_id_count(const struct bert_config *config);

/* `batch` has been checked. `pass` is NULL in evaluation. */
struct inputs inputs_load(struct bert_backend *backend, const struct input_buffers *buffers,
                          const struct bert_config *config, const struct bert_limits *limits,
                          const struct bert_batch *batch, const struct bert_pass *pass);
