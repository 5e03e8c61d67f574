#include "worker/apps/bert/train/options.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "worker/apps/bert/data/sampler.h"
#include "worker/apps/bert/model/backend.h"
#include "worker/apps/bert/presets/options.h"
#include "worker/apps/bert/train/exchange/exchange.h"

enum {
    MAX_DEFAULT_WARMUP = 10000,
    USUAL_CHECKPOINT_EVERY = 1000,
    MAX_BATCH = 1 << 20,
    SHAPE_GROUP = 1,
};

static const char *const schedule_names[] = {"linear", "cosine", "constant", NULL};
static const char *const order_names[] = {"priority", "fifo", NULL};

/* For tiny, mini, base and large, and others of about their widths. Micro-batches are in tokens. On
 * the CPU a small one stays in the caches; a GPU needs a large one to be kept busy. */
static const struct size_defaults {
    int widest;
    double adamw_rate, lamb_rate;
    int cpu_tokens, gpu_tokens;
} defaults[] = {
    {128, 1e-3, 1e-2, 1024, 65536},
    {384, 5e-4, 5e-3, 1024, 65536},
    {768, 1e-4, 1e-3, 2048, 32768},
    {INT_MAX, 1e-4, 1e-3, 2048, 16384},
};

static const struct size_defaults *defaults_for(const struct bert_config *config)
{
    const struct size_defaults *row = defaults;
    while (config->hidden_size > row->widest)
        row++;
    return row;
}

static const struct train_options unparsed = {
    .sequence_length = 128,
    .global_batch = 256,
    .model = OPTION_UNSET,
    .long_steps = OPTION_UNSET,
    .dropout = OPTION_UNSET,
    .gelu = OPTION_UNSET,
    .learning_rate = OPTION_UNSET,
    .warmup_steps = OPTION_UNSET,
    .checkpoint_every = OPTION_UNSET,
    .keep_checkpoints = 3,
    .weight_decay = 0.01,
    .clip_norm = 1,
    .held_out_every = 1000,
    .held_out_samples = 2048,
    .outer_learning_rate = 1,
};

static void settle_second_phase(const struct cli_command *command, struct train_options *o)
{
    if (!o->long_length) {
        if (o->long_steps > 0 || o->long_global_batch)
            cli_refuse(command, "a second phase needs --long-seq-len");
        o->long_steps = 0;
        return;
    }
    if (o->long_length < o->sequence_length)
        cli_refuse(command, "--long-seq-len is %" PRId64 ", which is less than --seq-len %" PRId64,
                   o->long_length, o->sequence_length);
    if (o->long_steps > o->steps)
        cli_refuse(command, "--long-steps is %" PRId64 ", but they are part of --steps %" PRId64,
                   o->long_steps, o->steps);
    if (o->long_steps == OPTION_UNSET)
        o->long_steps = (int64_t)divide_up(o->steps, 10);
    if (!o->long_global_batch)
        o->long_global_batch =
            (int64_t)divide_up(o->global_batch * o->sequence_length, o->long_length);
}

static void settle(const struct cli_command *command, struct train_options *o)
{
    if (o->model == OPTION_UNSET && !o->model_config && !o->init_from)
        cli_refuse(command, "--model is required, unless --model-config or --init-from gives one");
    if (o->sync_every && o->comm != COMM_GRADSUM)
        cli_refuse(command, "--sync-every needs --comm gradsum");
    if (!o->sync_every && (o->outer_learning_rate != unparsed.outer_learning_rate ||
                           o->outer_momentum != unparsed.outer_momentum))
        cli_refuse(command, "--outer-learning-rate and --outer-momentum need --sync-every");
    settle_second_phase(command, o);
    if (o->warmup_steps == OPTION_UNSET)
        o->warmup_steps = (int64_t)min_u64(o->steps / 10, MAX_DEFAULT_WARMUP);
    if (o->checkpoint_every == OPTION_UNSET)
        o->checkpoint_every =
            o->resume || o->steps >= USUAL_CHECKPOINT_EVERY ? USUAL_CHECKPOINT_EVERY : 0;
}

static const char example[] =
    "gradsum run --workers 2 --servers 1 -- gradsum-bert train --data corpus \\\n"
    "      --output model --model tiny --seq-len 128 --global-batch 32 --steps 400";

void options_parse(struct train_options *options, int argc, char **argv)
{
    struct train_options *o = options;
    *o = unparsed;
    const struct cli_option table[] = {
        {"data", CLI_TEXT, &o->data, "DIR", "A corpus from 'gradsum-bert prepare'",
         .required = true},
        {"output", CLI_TEXT, &o->output, "DIR", "Where rank 0 writes the metrics and the model",
         .required = true},
        {"overwrite", CLI_FLAG, &o->overwrite,
         .help = "Remove an earlier run's files from --output"},
        {"model", CLI_CHOICE, &o->model, .help = "The model's size", .choices = bert_size_names,
         .group = SHAPE_GROUP},
        {"model-config", CLI_TEXT, &o->model_config, "FILE",
         .help = "A Hugging Face config.json, in place of a size", .group = SHAPE_GROUP},
        {"init-from", CLI_TEXT, &o->init_from, "MODEL",
         .help = "Start from a Hugging Face BERT: a folder, or a name on the hub"},
        {"gelu", CLI_CHOICE, &o->gelu,
         .help = "GELU's exact form, or the approximate (the model's own, or erf)",
         .choices = bert_gelu_names},
        {"steps", CLI_INTEGER, &o->steps, "N", "Optimizer steps", .required = true, .min = 1,
         .max = 1e12},
        {"seq-len", CLI_INTEGER, &o->sequence_length, "N", "The most tokens in a sequence (128)",
         .min = SAMPLE_MIN_LENGTH, .max = SAMPLE_MAX_LENGTH},
        {"global-batch", CLI_INTEGER, &o->global_batch, "N",
         "Sequences in a step, over all ranks (256)", .min = 1, .max = MAX_BATCH},
        {"long-seq-len", CLI_INTEGER, &o->long_length, "N",
         "End with a second phase at this length", .min = SAMPLE_MIN_LENGTH,
         .max = SAMPLE_MAX_LENGTH},
        {"long-steps", CLI_INTEGER, &o->long_steps, "N",
         "How many of --steps are in that phase (a tenth)", .max = 1e12},
        {"long-global-batch", CLI_INTEGER, &o->long_global_batch, "N",
         "Its sequences in a step (as many tokens as before)", .min = 1, .max = MAX_BATCH},
        {"whole-words", CLI_FLAG, &o->whole_words, .help = "Mask a word's pieces together"},
        {"no-next-sentence", CLI_FLAG, &o->no_next_sentence,
         .help = "Train on single passages, by the masked-LM loss alone"},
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
        {"resume", CLI_FLAG, &o->resume,
         .help = "Go on from the latest checkpoint, if there is one"},
        {"checkpoint-every", CLI_INTEGER, &o->checkpoint_every, "N",
         "Steps between checkpoints; 0 saves only at a stop (1000)", .max = 1e12},
        {"keep-checkpoints", CLI_INTEGER, &o->keep_checkpoints, "N",
         "How many of the latest stay (3)", .min = 1, .max = 1e12},
        {"stop-after", CLI_INTEGER, &o->stop_after, "N",
         "Save a checkpoint and stop after N more steps", .min = 1, .max = 1e12},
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
        {"cuda-graphs", CLI_FLAG, &o->cuda_graphs,
         .help = "Replay the layers from CUDA graphs, padding batches a little"},
        {"fused-gelu", CLI_FLAG, &o->fused_gelu,
         .help = "Compute GELU inside cuBLASLt's products; needs the tanh form"},
        {"micro-batch", CLI_INTEGER, &o->micro_batch, "N",
         "The most sequences that a rank takes at once (auto)", .min = 1, .max = 1 << 16},
        {"comm", CLI_CHOICE, &o->comm, .help = "How gradients are summed (gradsum)",
         .choices = comm_names},
        {"wire", CLI_CHOICE, &o->wire, .help = "What gradients travel as (exact)",
         .choices = wire_names()},
        {"overlap", CLI_FLAG, &o->overlap,
         .help = "Update each layer as its sum arrives; clips by the last step's norm"},
        {"order", CLI_CHOICE, &o->order, .help = "Which layer's gradients travel first (priority)",
         .choices = order_names},
        {"sync-every", CLI_INTEGER, &o->sync_every, "H",
         "Local steps: ranks send their change in weights every H steps", .min = 1, .max = 1e6},
        {"outer-learning-rate", CLI_NUMBER, &o->outer_learning_rate, "X",
         "Of the Nesterov step on their mean change (1)", .max = 10},
        {"outer-momentum", CLI_NUMBER, &o->outer_momentum, "X", "Of that step (0)", .max = 0.999},
        {0},
    };
    const struct cli_command command = {
        .name = "gradsum-bert train",
        .usage = "--data DIR --output DIR --model SIZE --steps N [OPTION...]",
        .summary = "Pretrains BERT on the masked-LM and next-sentence tasks. The global batch is\n"
                   "fixed, so any number of workers trains the same model. Defaults are in ().",
        .example = example,
        .options = table,
    };
    preset_parse(&command, argc, argv);
    settle(&command, options);
}

void options_fit(struct train_options *options, struct bert_config *config)
{
    if (options->dropout != OPTION_UNSET)
        config->hidden_dropout_prob = config->attention_probs_dropout_prob = options->dropout;
    options->dropout = config->hidden_dropout_prob;
    if (options->gelu != OPTION_UNSET)
        config->hidden_act = options->gelu;
    options->gelu = config->hidden_act;
    int64_t longest = options->long_steps ? options->long_length : options->sequence_length;
    if (longest > config->max_position_embeddings)
        config->max_position_embeddings = (int)longest;
    const struct size_defaults *usual = defaults_for(config);
    if (options->learning_rate == OPTION_UNSET)
        options->learning_rate =
            options->optimizer == BERT_LAMB ? usual->lamb_rate : usual->adamw_rate;
}

int options_usual_micro_batch(const struct train_options *options, const struct bert_config *config,
                              enum bert_device device)
{
    const struct size_defaults *usual = defaults_for(config);
    int tokens = device == BERT_DEVICE_CPU ? usual->cpu_tokens : usual->gpu_tokens;
    return (int)divide_up(tokens, options->sequence_length);
}

bool options_measure_after(const struct train_options *options, int64_t step)
{
    return options->held_out && (step == options->steps || step % options->held_out_every == 0);
}

static const char *on_or_off(bool flag)
{
    return flag ? "on" : "off";
}

void options_describe_recipe(const struct train_options *options, char *text, size_t size)
{
    const struct train_options *o = options;
    snprintf(text, size,
             "--steps %" PRId64 "\n--seq-len %" PRId64 "\n--global-batch %" PRId64 "\n"
             "--long-steps %" PRId64 "\n--long-seq-len %" PRId64 "\n--long-global-batch %" PRId64
             "\n"
             "--whole-words %s\n--no-next-sentence %s\n--seed %" PRId64 "\n"
             "--optimizer %s\n--learning-rate %.15g\n--warmup-steps %" PRId64 "\n--schedule %s\n"
             "--weight-decay %.15g\n--clip-norm %.15g\n--dropout %.15g\n--wire %s\n--overlap %s\n",
             o->steps, o->sequence_length, o->global_batch, o->long_steps, o->long_length,
             o->long_global_batch, on_or_off(o->whole_words), on_or_off(o->no_next_sentence),
             o->seed, bert_optimizer_names[o->optimizer], o->learning_rate, o->warmup_steps,
             schedule_names[o->schedule], o->weight_decay, o->clip_norm, o->dropout,
             wire_name(o->wire), on_or_off(o->overlap));
    size_t used = strlen(text);
    snprintf(text + used, size - used,
             "--sync-every %" PRId64 "\n--outer-learning-rate %.15g\n--outer-momentum %.15g\n",
             o->sync_every, o->outer_learning_rate, o->outer_momentum);
}

void options_describe(const struct train_options *options, char *text, size_t size)
{
    const struct train_options *o = options;
    snprintf(text, size,
             "--resume %s\n--model %s\n--held-out-every %" PRId64 "\n--held-out-samples %" PRId64
             "\n"
             "--checkpoint-every %" PRId64 "\n--stop-after %" PRId64 "\n--comm %s\n--order %s\n"
             "--gelu %s\n--cuda-graphs %s\n--fused-gelu %s\n",
             on_or_off(o->resume), o->model == OPTION_UNSET ? "unset" : bert_size_names[o->model],
             o->held_out_every, o->held_out_samples, o->checkpoint_every, o->stop_after,
             comm_names[o->comm], order_names[o->order],
             o->gelu == OPTION_UNSET ? "unset" : bert_gelu_names[o->gelu],
             on_or_off(o->cuda_graphs), on_or_off(o->fused_gelu));
    options_describe_recipe(options, text + strlen(text), size - strlen(text));
}
