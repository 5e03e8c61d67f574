/* What a training run was asked to do: its command line, with the defaults filled in. */
#pragma once

#include <stdbool.h>

#include "worker/bert/model/model.h"

enum schedule {
    SCHEDULE_LINEAR,
    SCHEDULE_CONSTANT,
};

struct train_options {
    const char *data, *output;
    bool overwrite;

    int model; /* an enum bert_size */
    int64_t sequence_length, global_batch, steps, seed;
    double dropout;

    int optimizer; /* an enum bert_optimizer */
    int schedule;  /* an enum schedule */
    double learning_rate, weight_decay, clip_norm;
    int64_t warmup_steps;

    const char *held_out; /* or NULL */
    int64_t held_out_every, held_out_samples;

    int device, precision; /* an enum bert_device and an enum bert_precision */
    int comm;              /* an index into exchange_names */
    int64_t micro_batch;   /* 0 to choose one */
};

/* Exits after --help or a mistake. */
void options_parse(struct train_options *options, int argc, char **argv);

/* Writes one "NAME VALUE" line for each option that all ranks must share. */
void options_describe(const struct train_options *options, char *text, size_t size);

struct bert_config options_config(const struct train_options *options, uint32_t vocabulary_size);

/* The optimizer's settings at a step, counted from 0. */
struct bert_update options_update(const struct train_options *options, int64_t step);

/* The most sequences at a time that the size usually wants on this kind of device. */
int options_usual_micro_batch(const struct train_options *options, enum bert_device device);
