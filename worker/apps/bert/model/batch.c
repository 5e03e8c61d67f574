#include "worker/apps/bert/model/batch.h"

#include <stdlib.h>

enum status bert_batch_init(struct bert_batch *batch, const struct bert_limits *limits,
                            struct error *error)
{
    size_t sequences = (size_t)limits->sequences * limits->split;
    size_t tokens = (size_t)limits->sequences * limits->sequence_length;
    size_t masked = (size_t)limits->sequences * limits->masked_per_sequence;
    *batch = (struct bert_batch){
        .offsets = calloc(sequences + 1, sizeof(int32_t)),
        .samples = calloc(sequences, sizeof(uint64_t)),
        .next_labels = calloc(sequences, sizeof(int32_t)),
        .tokens = calloc(tokens, sizeof(int32_t)),
        .types = calloc(tokens, sizeof(int32_t)),
        .masked_positions = calloc(masked, sizeof(int32_t)),
        .masked_labels = calloc(masked, sizeof(int32_t)),
    };
    if (batch->offsets && batch->samples && batch->next_labels && batch->tokens && batch->types &&
        batch->masked_positions && batch->masked_labels)
        return STATUS_OK;
    bert_batch_free(batch);
    return FAIL_MEMORY(error, "a batch");
}

void bert_batch_free(struct bert_batch *batch)
{
    free(batch->offsets);
    free(batch->samples);
    free(batch->next_labels);
    free(batch->tokens);
    free(batch->types);
    free(batch->masked_positions);
    free(batch->masked_labels);
    *batch = (struct bert_batch){0};
}

static enum status check_value(const char *what, int64_t value, int64_t min, int64_t max,
                               struct error *error)
{
    if (value >= min && value <= max)
        return STATUS_OK;
    return FAIL(error, STATUS_ARGUMENT, "a batch has %s %lld, outside %lld to %lld", what,
                (long long)value, (long long)min, (long long)max);
}

static enum status check_sequences(const struct bert_batch *batch, const struct bert_limits *limits,
                                   struct error *error)
{
    TRY(check_value("a sequence count of", batch->sequence_count, 0,
                    (int64_t)limits->sequences * limits->split, error));
    TRY(check_value("a first offset of", batch->offsets[0], 0, 0, error));
    for (int s = 0; s < batch->sequence_count; s++) {
        int64_t length = (int64_t)batch->offsets[s + 1] - batch->offsets[s];
        TRY(check_value("a sequence of length", length, 1, limits->sequence_length, error));
        TRY(check_value("the next-sentence label", batch->next_labels[s], BERT_NO_LABEL, 1, error));
    }
    return check_value("a token count of", bert_batch_tokens(batch), 0,
                       (int64_t)limits->sequences * limits->sequence_length, error);
}

enum status bert_batch_check(const struct bert_batch *batch, const struct bert_config *config,
                             const struct bert_limits *limits, struct error *error)
{
    TRY(check_sequences(batch, limits, error));
    int tokens = bert_batch_tokens(batch);
    for (int t = 0; t < tokens; t++) {
        TRY(check_value("the token id", batch->tokens[t], 0, config->vocab_size - 1, error));
        TRY(check_value("the token type", batch->types[t], 0, config->type_vocab_size - 1, error));
    }
    TRY(check_value("a masked count of", batch->masked_count, 0,
                    limits->sequences * limits->masked_per_sequence, error));
    for (int i = 0; i < batch->masked_count; i++) {
        int least = i == 0 ? 0 : batch->masked_positions[i - 1] + 1;
        TRY(check_value("the masked position", batch->masked_positions[i], least, tokens - 1,
                        error));
        TRY(check_value("the label", batch->masked_labels[i], 0, config->vocab_size - 1, error));
    }
    return STATUS_OK;
}

double bert_batch_flops(const struct bert_batch *batch, const struct bert_config *config)
{
    double hidden = config->hidden_size;
    double pairs = 0;
    for (int s = 0; s < batch->sequence_count; s++) {
        double length = batch->offsets[s + 1] - batch->offsets[s];
        pairs += length * length;
    }
    double dense = hidden * (4 * hidden + 2 * config->intermediate_size) * bert_batch_tokens(batch);
    double encoder = config->num_hidden_layers * (dense + 2 * hidden * pairs);
    double heads = hidden * (hidden + config->vocab_size) * batch->masked_count +
                   hidden * (hidden + 2) * batch->sequence_count;
    /* A multiply and an add for each term, once forward and twice backward. */
    return 6 * (encoder + heads);
}
