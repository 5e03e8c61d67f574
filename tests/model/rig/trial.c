#include "tests/model/rig/trial.h"

#include <math.h>
#include <stdlib.h>

#include "worker/apps/bert/model/backend.h"
#include "worker/apps/bert/model/random.h"

struct bert_config trial_config(int hidden_size)
{
    struct bert_config config = bert_config_of_size(BERT_TINY, 75);
    config.hidden_size = hidden_size;
    config.intermediate_size = 2 * hidden_size + 8;
    config.max_position_embeddings = 160;
    config.initializer_range = 1 / sqrt(hidden_size);
    return config;
}

void trial_open(struct trial *trial, struct bert_backend_options options,
                const struct bert_config *config, const struct bert_limits *limits)
{
    options.keeps_backup = true;
    *trial = (struct trial){.config = *config, .limits = *limits};
    ASSERT_OK(bert_backend_open(&options, &trial->backend, &error));
    ASSERT_OK(bert_model_create(trial->backend, config, limits, &trial->model, &error));
    ASSERT_OK(bert_model_initialize(trial->model, 7, &error));
    ASSERT_OK(bert_batch_init(&trial->batch, limits, &error));
    for (int i = 0; i < bert_model_parameter_count(trial->model); i++)
        trial->value_count += bert_model_parameter(trial->model, i)->count;
    trial_fill(trial, 0, limits->sequences);
}

void trial_close(struct trial *trial)
{
    bert_batch_free(&trial->batch);
    bert_model_destroy(trial->model);
    bert_backend_close(trial->backend);
}

static void append_sample(struct trial *trial, int sample)
{
    struct bert_batch *batch = &trial->batch;
    int longest = trial->limits.sequence_length;
    int length = sample == 0 ? longest : 1 + (int)random_below(random_at(1, sample), longest);
    int start = bert_batch_tokens(batch);
    int masked_end = batch->masked_count + trial->limits.masked_per_sequence;
    for (int t = 0; t < length; t++) {
        uint64_t key = random_at(random_at(2, sample), t);
        batch->tokens[start + t] = (int)random_below(random_at(key, 0), trial->config.vocab_size);
        batch->types[start + t] = 2 * t >= length;
        if (random_unit(random_at(key, 1)) < 0.25 && batch->masked_count < masked_end) {
            batch->masked_positions[batch->masked_count] = start + t;
            batch->masked_labels[batch->masked_count++] =
                (int)random_below(random_at(key, 2), trial->config.vocab_size);
        }
    }
    batch->samples[batch->sequence_count] = sample;
    batch->next_labels[batch->sequence_count] = sample % 3 == 2 ? BERT_NO_LABEL : sample % 3;
    batch->offsets[++batch->sequence_count] = start + length;
}

void trial_fill(struct trial *trial, int first, int count)
{
    trial->batch.sequence_count = 0;
    trial->batch.masked_count = 0;
    for (int sample = first; sample < first + count; sample++)
        append_sample(trial, sample);
}

struct bert_pass trial_pass(uint64_t step, bool first)
{
    return (struct bert_pass){
        .seed = 3, .step = step, .masked_total = 1000, .next_total = 100, .first = first};
}

double trial_accumulate(struct trial *trial, uint64_t step, bool first)
{
    struct bert_pass pass = trial_pass(step, first);
    struct bert_report report;
    ASSERT_OK(bert_model_accumulate(trial->model, &trial->batch, &pass, &error));
    ASSERT_OK(bert_model_report(trial->model, &report, &error));
    return report.masked.loss / (double)pass.masked_total +
           report.next.loss / (double)pass.next_total;
}

struct bert_report trial_update(struct trial *trial, enum bert_optimizer optimizer)
{
    struct bert_update update = {optimizer,        .learning_rate = 2e-3, .beta1 = 0.9,
                                 .beta2 = 0.999,   .epsilon = 1e-6,       .weight_decay = 0.01,
                                 .clip_norm = 0.05};
    struct bert_report report;
    ASSERT_OK(bert_model_update(trial->model, &update, &error));
    ASSERT_OK(bert_model_report(trial->model, &report, &error));
    return report;
}

float *trial_read(struct trial *trial, enum bert_plane plane)
{
    float *all = malloc(trial->value_count * sizeof *all);
    assert_non_null(all);
    float *values = all;
    for (int i = 0; i < bert_model_parameter_count(trial->model); i++) {
        const struct bert_parameter *p = bert_model_parameter(trial->model, i);
        ASSERT_OK(bert_model_read(trial->model, p->name, plane, values, p->count, &error));
        values += p->count;
    }
    return all;
}

void trial_write(struct trial *trial, enum bert_plane plane, const float *values)
{
    for (int i = 0; i < bert_model_parameter_count(trial->model); i++) {
        const struct bert_parameter *p = bert_model_parameter(trial->model, i);
        ASSERT_OK(bert_model_write(trial->model, p->name, plane, values, p->count, &error));
        values += p->count;
    }
}

double distance(const float *a, const float *b, uint64_t count)
{
    double squares = 0;
    for (uint64_t i = 0; i < count; i++) {
        double gap = (double)a[i] - (b ? b[i] : 0);
        squares += gap * gap;
    }
    return sqrt(squares);
}

double relative_error(const float *actual, const float *expected, uint64_t count)
{
    return distance(actual, expected, count) / distance(expected, NULL, count);
}
