#include "tests/model/rig/files.h"

#include <stdio.h>
#include <stdlib.h>

void must(enum status status, const struct error *error)
{
    if (status == STATUS_OK)
        return;
    fprintf(stderr, "%s\n", error->message);
    exit(1);
}

static void read_words(FILE *file, int32_t *words, int count, int room)
{
    struct error error;
    if (count < 0 || count > room || fread(words, sizeof *words, count, file) != (size_t)count)
        must(FAIL(&error, STATUS_ARGUMENT, "the case is cut short or exceeds its limits"), &error);
}

static int read_word(FILE *file)
{
    int32_t word = 0;
    read_words(file, &word, 1, 1);
    return word;
}

static void read_batch(FILE *file, const struct bert_limits *limits, struct bert_batch *batch)
{
    struct error error;
    must(bert_batch_init(batch, limits, &error), &error);
    int sequences = batch->sequence_count = read_word(file);
    int masked = batch->masked_count = read_word(file);
    int token_room = limits->sequences * limits->sequence_length;
    int masked_room = limits->sequences * limits->masked_per_sequence;
    read_words(file, batch->offsets, sequences + 1, limits->sequences + 1);
    read_words(file, batch->next_labels, sequences, limits->sequences);
    read_words(file, batch->tokens, bert_batch_tokens(batch), token_room);
    read_words(file, batch->types, bert_batch_tokens(batch), token_room);
    read_words(file, batch->masked_positions, masked, masked_room);
    read_words(file, batch->masked_labels, masked, masked_room);
    for (int s = 0; s < sequences; s++)
        batch->samples[s] = s;
}

void test_case_read(struct test_case *test_case, const char *path)
{
    struct error error;
    FILE *file = fopen(path, "rb");
    if (!file)
        must(FAIL_ERRNO(&error, "cannot open %s", path), &error);
    struct bert_config *config = &test_case->config;
    *config = bert_config_of_size(BERT_TINY, read_word(file));
    config->hidden_size = read_word(file);
    config->num_hidden_layers = read_word(file);
    config->num_attention_heads = read_word(file);
    config->intermediate_size = read_word(file);
    config->max_position_embeddings = read_word(file);
    config->hidden_act = read_word(file);
    test_case->limits.sequences = read_word(file);
    test_case->limits.sequence_length = read_word(file);
    test_case->limits.masked_per_sequence = read_word(file);
    test_case->limits.split = 1;
    test_case->batch_count = read_word(file);
    test_case->batches = calloc(test_case->batch_count, sizeof(struct bert_batch));
    if (!test_case->batches)
        must(FAIL_MEMORY(&error, "batches"), &error);
    for (int i = 0; i < test_case->batch_count; i++)
        read_batch(file, &test_case->limits, &test_case->batches[i]);
    fclose(file);
}

void test_case_free(struct test_case *test_case)
{
    for (int i = 0; i < test_case->batch_count; i++)
        bert_batch_free(&test_case->batches[i]);
    free(test_case->batches);
}

struct bert_pass whole_step(const struct bert_batch *batch, uint64_t step)
{
    return (struct bert_pass){
        .seed = 1,
        .step = step,
        .masked_total = batch->masked_count,
        .next_total = batch->sequence_count,
        .first = true,
    };
}
