/* What a training run was asked to do: its command line, with the defaults filled in. */
#pragma once

#include <stdbool.h>

#include "worker/apps/bert/model/model.h"

enum {
    OPTION_UNSET = -1
};

enum schedule {
    SCHEDULE_LINEAR,
    SCHEDULE_COSINE,
    SCHEDULE_CONSTANT,
};

enum order {
    ORDER_PRIORITY,
    ORDER_FIFO,
};

struct train_options {
    const char *data, *output;
    bool overwrite;

    int model;                            /* an enum bert_size, or OPTION_UNSET */
    const char *model_config, *init_from; /* or NULL */
    double dropout;                       /* or OPTION_UNSET, for the model's own */
    int gelu;                             /* an enum bert_gelu, or likewise */

    int64_t sequence_length, global_batch, steps, seed;
    int64_t long_steps, long_length, long_global_batch; /* the second phase */
    bool whole_words, no_next_sentence;

    int optimizer; /* an enum bert_optimizer */
    int schedule;  /* an enum schedule */
    double learning_rate, weight_decay, clip_norm;
    int64_t warmup_steps;

    bool resume;
    int64_t checkpoint_every, stop_after; /* 0 for never */
    int64_t keep_checkpoints;

    const char *held_out; /* or NULL */
    int64_t held_out_every, held_out_samples;

    int device, precision; /* an enum bert_device and an enum bert_precision */
    bool cuda_graphs, fused_gelu;
    int64_t micro_batch; /* 0 to choose one */
    int comm;            /* enum comm_kind */
    int wire, order;     /* a gradsum_wire and an enum order */
    bool overlap;

    int64_t sync_every; /* 0 without local steps */
    double outer_learning_rate, outer_momentum;
};

/* Exits after --help or a mistake. */
void options_parse(struct train_options *options, int argc, char **argv);

/* Gives the architecture the dropout, the GELU and the length that were asked for, and the options
 * the defaults that follow its size. */
void options_fit(struct train_options *options, struct bert_config *config);

/* The most sequences at a time that a model usually wants on this kind of device. */
int options_usual_micro_batch(const struct train_options *options, const struct bert_config *config,
                              enum bert_device device);

/* Whether the held-out loss is measured once `step` steps are done. */
bool options_measure_after(const struct train_options *options, int64_t step);

/* Writes one "NAME VALUE" line for each option that decides how the weights change. */
void options_describe_recipe(const struct train_options *options, char *text, size_t size);

/* Likewise, for each option that all ranks must share. */
void options_describe(const struct train_options *options, char *text, size_t size);
