#include "worker/apps/bert/model/layers/inputs.h"

#include <string.h>

/* What padding rounds up to. Empty segments and a length that none has cost only idle blocks. */
enum {
    SEGMENT_STEP = 16,
    LENGTH_STEP = 64,
    TOKEN_STEPS = 64, /* in the largest batch */
};

struct packer {
    const struct input_buffers *buffers;
    size_t used;
};

static uint64_t most_tokens(const struct bert_limits *limits)
{
    return (uint64_t)limits->sequences * limits->sequence_length;
}

static uint64_t token_step(const struct bert_limits *limits)
{
    return round_up(divide_up(most_tokens(limits), TOKEN_STEPS), LENGTH_STEP);
}

uint64_t input_words(const struct bert_limits *limits)
{
    uint64_t sequences = limits->sequences;
    uint64_t tokens = most_tokens(limits);
    uint64_t padding_segments = token_step(limits) + SEGMENT_STEP;
    uint64_t ids_and_grouping = tokens + (3 * tokens + 1);
    return (2 * sequences * limits->split + 1) + 2 * sequences * limits->masked_per_sequence +
           padding_segments + tokens + TABLE_COUNT * ids_and_grouping;
}

int input_id_count(const struct bert_config *config)
{
    return (int)max_u64(config->vocab_size,
                        max_u64(config->max_position_embeddings, config->type_vocab_size));
}

static int32_t *reserve(struct packer *packer, size_t count)
{
    packer->used += count;
    return packer->buffers->host + packer->used - count;
}

static const int32_t *on_device(const struct packer *packer, const int32_t *host)
{
    return packer->buffers->device + (host - packer->buffers->host);
}

static const int32_t *pack(struct packer *packer, const int32_t *values, size_t count)
{
    return on_device(packer, memcpy(reserve(packer, count), values, count * sizeof *values));
}

/* Room for a value of each token, with zeros for the padding after `rows`. */
static int32_t *reserve_tokens(struct packer *packer, const struct inputs *inputs, int rows)
{
    int32_t *values = reserve(packer, inputs->tokens);
    memset(values + rows, 0, (inputs->tokens - rows) * sizeof *values);
    return values;
}

static const int32_t *pack_offsets(struct packer *packer, const struct bert_batch *batch,
                                   const struct inputs *inputs)
{
    int32_t *offsets = reserve(packer, inputs->segments + 1);
    memcpy(offsets, batch->offsets, (inputs->sequences + 1) * sizeof *offsets);
    for (int s = inputs->sequences; s < inputs->segments; s++)
        offsets[s + 1] = (int32_t)min_u64(offsets[s] + inputs->longest, inputs->tokens);
    return on_device(packer, offsets);
}

/* A counting sort, which keeps each id's rows in order. */
static struct grouping pack_grouping(struct packer *packer, const int32_t *row_ids, int rows,
                                     int id_count)
{
    int32_t *cursors = memset(packer->buffers->id_counts, 0, id_count * sizeof(int32_t));
    int count = 0;
    for (int row = 0; row < rows; row++)
        count += cursors[row_ids[row]]++ == 0;

    int32_t *ids = reserve(packer, count);
    int32_t *starts = reserve(packer, count + 1);
    int32_t *sorted = reserve(packer, rows);
    starts[0] = 0;
    for (int id = 0, group = 0; group < count; id++) {
        if (cursors[id] == 0)
            continue;
        ids[group] = id;
        starts[group + 1] = starts[group] + cursors[id];
        cursors[id] = starts[group++];
    }
    for (int row = 0; row < rows; row++)
        sorted[cursors[row_ids[row]]++] = row;
    return (struct grouping){count, on_device(packer, ids), on_device(packer, starts),
                             on_device(packer, sorted)};
}

static void describe_tokens(const struct bert_batch *batch, uint64_t step_key, int32_t *positions,
                            uint32_t *keys)
{
    for (int s = 0; s < batch->sequence_count; s++) {
        uint64_t sample_key = random_at(step_key, batch->samples[s]);
        for (int t = batch->offsets[s]; t < batch->offsets[s + 1]; t++) {
            positions[t] = t - batch->offsets[s];
            keys[t] = (uint32_t)random_at(sample_key, positions[t]);
        }
    }
}

static struct inputs measure(const struct bert_batch *batch)
{
    struct inputs inputs = {
        .sequences = batch->sequence_count,
        .segments = batch->sequence_count,
        .tokens = bert_batch_tokens(batch),
        .masked = batch->masked_count,
    };
    for (int s = 0; s < inputs.sequences; s++) {
        inputs.longest = (int)max_u64(inputs.longest, batch->offsets[s + 1] - batch->offsets[s]);
        inputs.next_labelled += batch->next_labels[s] != BERT_NO_LABEL;
    }
    return inputs;
}

static void pad(struct inputs *inputs, const struct bert_limits *limits)
{
    uint64_t step = token_step(limits);
    inputs->tokens = (int)min_u64(round_up(inputs->tokens, step), most_tokens(limits));
    inputs->longest = (int)min_u64(round_up(inputs->longest, LENGTH_STEP), limits->sequence_length);
    inputs->segments =
        (int)round_up(inputs->sequences + divide_up(step, inputs->longest), SEGMENT_STEP);
}

struct inputs inputs_load(struct bert_backend *backend, const struct input_buffers *buffers,
                          const struct bert_config *config, const struct bert_limits *limits,
                          const struct bert_batch *batch, const struct bert_pass *pass)
{
    struct inputs inputs = measure(batch);
    int rows = inputs.tokens;
    if (pass && backend->uses_graphs && inputs.longest > 0)
        pad(&inputs, limits);
    struct packer packer = {buffers, 0};
    int32_t *positions = reserve_tokens(&packer, &inputs, rows);
    int32_t *keys = reserve_tokens(&packer, &inputs, rows);
    int32_t *words = reserve_tokens(&packer, &inputs, rows);
    int32_t *types = reserve_tokens(&packer, &inputs, rows);
    uint64_t step_key = pass ? random_at(random_key(pass->seed, RANDOM_DROPOUT), pass->step) : 0;
    describe_tokens(batch, step_key, positions, (uint32_t *)keys);

    inputs.token_keys = (const uint32_t *)on_device(&packer, keys);
    inputs.ids[TABLE_POSITIONS] = on_device(&packer, positions);
    inputs.ids[TABLE_WORDS] =
        on_device(&packer, memcpy(words, batch->tokens, rows * sizeof *words));
    inputs.ids[TABLE_TYPES] = on_device(&packer, memcpy(types, batch->types, rows * sizeof *types));
    inputs.offsets = pack_offsets(&packer, batch, &inputs);
    inputs.next_labels = pack(&packer, batch->next_labels, inputs.sequences);
    inputs.masked_positions = pack(&packer, batch->masked_positions, inputs.masked);
    inputs.masked_labels = pack(&packer, batch->masked_labels, inputs.masked);
    if (pass) {
        struct grouping *by = inputs.groupings;
        by[TABLE_WORDS] = pack_grouping(&packer, batch->tokens, rows, config->vocab_size);
        by[TABLE_POSITIONS] = pack_grouping(&packer, positions, rows, inputs.longest);
        by[TABLE_TYPES] = pack_grouping(&packer, batch->types, rows, config->type_vocab_size);
    }
    backend->ops->upload(backend, buffers->device, buffers->host, packer.used * sizeof(int32_t));
    return inputs;
}
