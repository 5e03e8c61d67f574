#include "worker/bert/train/options.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/cli.h"
#include "worker/bert/data/sampler.h"
#include "worker/bert/train/exchange/exchange.h"

enum {
    UNSET = -1,
    MAX_DEFAULT_WARMUP = 10000,
    MAX_BATCH = 1 << 20,
};

static const char *const schedule_names[] = {"linear", "constant", NULL};

/* Micro-batches are in tokens. On the CPU a small one stays in the caches; a GPU needs a large one
 * to be kept busy. */
static const struct {
    double adamw_rate, lamb_rate;
    int cpu_tokens, gpu_tokens;
} defaults[] = {
    [BERT_TINY] = {1e-3, 1e-2, 1024, 65536},
    [BERT_MINI] = {5e-4, 5e-3, 1024, 65536},
    [BERT_BASE] = {1e-4, 1e-3, 2048, 32768},
    [BERT_LARGE] = {1e-4, 1e-3, 2048, 16384},
};

static void fill_in_defaults(struct train_options *options)
{
    if (options->learning_rate == UNSET)
        options->learning_rate = options->optimizer == BERT_LAMB
                                     ? defaults[options->model].lamb_rate
                                     : defaults[options->model].adamw_rate;
    if (options->warmup_steps == UNSET)
        options->warmup_steps = (int64_t)min_u64(options->steps / 10, MAX_DEFAULT_WARMUP);
}

void options_parse(struct train_options *options, int argc, char **argv)
{
    struct train_options *o = options;
    *o = (struct train_options){
        .sequence_length = 128,
        .global_batch = 256,
        .dropout = 0.1,
        .learning_rate = UNSET,
        .warmup_steps = UNSET,
        .weight_decay = 0.01,
        .clip_norm = 1,
        .held_out_every = 1000,
        .held_out_samples = 2048,
    };
    const struct cli_option table[] = {
        {"data", CLI_TEXT, &o->data, "DIR", "A corpus from 'gradsum-bert prepare'",
         .required = true},
        {"output", CLI_TEXT, &o->output, "DIR", "Where rank 0 writes the metrics and the model",
         .required = true},
        {"overwrite", CLI_FLAG, &o->overwrite, .help = "Replace a model that is there"},
        {"model", CLI_CHOICE, &o->model, .help = "The model's size", .required = true,
         .choices = bert_size_names},
        {"steps", CLI_INTEGER, &o->steps, "N", "Optimizer steps", .required = true, .min = 1,
         .max = 1e12},
        {"seq-len", CLI_INTEGER, &o->sequence_length, "N", "The most tokens in a sequence (128)",
         .min = SAMPLE_MIN_LENGTH, .max = SAMPLE_MAX_LENGTH},
        {"global-batch", CLI_INTEGER, &o->global_batch, "N",
         "Sequences in a step, over all ranks (256)", .min = 1, .max = MAX_BATCH},
        {"seed", CLI_INTEGER, &o->seed, "N", "Decides weights, order, masks and dropout (0)",
         .max = 1e18},
        {"optimizer", CLI_CHOICE, &o->optimizer, .help = "The optimizer (adamw)",
         .choices = bert_optimizer_names},
        {"learning-rate", CLI_NUMBER, &o->learning_rate, "X",
         "The peak (by size: 1e-3 for tiny to 1e-4 for base)", .max = 1e6},
        {"warmup-steps", CLI_INTEGER, &o->warmup_steps, "N",
         "Steps to the peak (a tenth, at most 10000)", .max = 1e12},
        {"schedule", CLI_CHOICE, &o->schedule, .help = "The rate after the peak (linear, to zero)",
         .choices = schedule_names},
        {"weight-decay", CLI_NUMBER, &o->weight_decay, "X", "Decoupled weight decay (0.01)",
         .max = 1},
        {"clip-norm", CLI_NUMBER, &o->clip_norm, "X", "The largest gradient norm; 0 is off (1)",
         .max = 1e9},
        {"dropout", CLI_NUMBER, &o->dropout, "P", "On hidden states and attention (0.1)",
         .max = 0.9},
        {"held-out", CLI_TEXT, &o->held_out, "DIR", .help = "A corpus to measure the loss on"},
        {"held-out-every", CLI_INTEGER, &o->held_out_every, "N",
         "Steps between those, besides the last (1000)", .min = 1, .max = 1e12},
        {"held-out-samples", CLI_INTEGER, &o->held_out_samples, "N",
         "The most sequences to measure on (2048)", .min = 1, .max = 1e12},
        {"device", CLI_CHOICE, &o->device, .help = "Where to compute (auto: a GPU if there is one)",
         .choices = bert_device_names},
        {"precision", CLI_CHOICE, &o->precision,
         .help = "Of activations (auto: the best that the device has)",
         .choices = bert_precision_names},
        {"micro-batch", CLI_INTEGER, &o->micro_batch, "N",
         "The most sequences that a rank takes at once (auto)", .min = 1, .max = 1 << 16},
        {"comm", CLI_CHOICE, &o->comm, .help = "How gradients are summed (gradsum)",
         .choices = exchange_names},
        {0},
    };
    const struct cli_command command = {
        .name = "gradsum-bert train",
        .usage = "--data DIR --output DIR --model SIZE --steps N [OPTION...]",
        .summary = "Pretrains BERT on the masked-LM and next-sentence tasks. The global batch is\n"
                   "fixed, so any number of workers trains the same model. Defaults are in ().",
        .example = "gradsum run --workers 2 --servers 1 -- gradsum-bert train --data corpus \\\n"
                   "      --output model --model tiny --seq-len 128 --global-batch 32 --steps 400",
        .options = table,
    };
    cli_parse(&command, argc, argv);
    fill_in_defaults(options);
}

void options_describe(const struct train_options *options, char *text, size_t size)
{
    const struct train_options *o = options;
    snprintf(text, size,
             "--model %s\n--steps %" PRId64 "\n--seq-len %" PRId64 "\n--global-batch %" PRId64
             "\n--seed %" PRId64 "\n--optimizer %s\n--learning-rate %.15g\n--warmup-steps %" PRId64
             "\n--schedule %s\n--weight-decay %.15g\n--clip-norm %.15g\n--dropout %.15g\n"
             "--held-out-every %" PRId64 "\n--held-out-samples %" PRId64 "\n--comm %s\n",
             bert_size_names[o->model], o->steps, o->sequence_length, o->global_batch, o->seed,
             bert_optimizer_names[o->optimizer], o->learning_rate, o->warmup_steps,
             schedule_names[o->schedule], o->weight_decay, o->clip_norm, o->dropout,
             o->held_out_every, o->held_out_samples, exchange_names[o->comm]);
}

struct bert_config options_config(const struct train_options *options, uint32_t vocabulary_size)
{
    struct bert_config config = bert_config_of_size(options->model, (int)vocabulary_size);
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = options->dropout;
    if (options->sequence_length > config.max_position_embeddings)
        config.max_position_embeddings = (int)options->sequence_length;
    return config;
}

/* Neither the first step nor the last has a rate of zero. */
static double share_of_peak(const struct train_options *options, int64_t step)
{
    if (step < options->warmup_steps)
        return (double)(step + 1) / (double)options->warmup_steps;
    if (options->schedule == SCHEDULE_CONSTANT)
        return 1;
    return (double)(options->steps - step) / (double)(options->steps - options->warmup_steps);
}

struct bert_update options_update(const struct train_options *options, int64_t step)
{
    return (struct bert_update){
        .optimizer = options->optimizer,
        .learning_rate = options->learning_rate * share_of_peak(options, step),
        .beta1 = 0.9,
        .beta2 = 0.999,
        .epsilon = 1e-6,
        .weight_decay = options->weight_decay,
        .clip_norm = options->clip_norm,
    };
}

int options_usual_micro_batch(const struct train_options *options, enum bert_device device)
{
    int tokens = device == BERT_DEVICE_CPU ? defaults[options->model].cpu_tokens
                                           : defaults[options->model].gpu_tokens;
    return (int)divide_up(tokens, options->sequence_length);
}
