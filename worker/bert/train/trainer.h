/* One rank of a training run. command.c sets it up and takes it down; loop.c runs its steps. */
#pragma once

#include "worker/bert/data/sampler.h"
#include "worker/bert/train/exchange/exchange.h"
#include "worker/bert/train/options.h"
#include "worker/bert/train/output/metrics.h"
#include "worker/bert/train/output/progress.h"

/* A corpus as a source of batches. */
struct source {
    struct corpus corpus;
    struct sampler sampler;
    struct bert_batch batch;
};

struct trainer {
    struct train_options options;
    struct job job;
    struct source training, held_out;

    struct bert_backend *backend;
    struct bert_config config;
    struct bert_model *model;
    int micro_batch;
    struct exchange *exchange; /* NULL in a job of one */

    /* The latest step and held-out pass. They live here since a sum may be writing to them. */
    struct record record;
    bool record_pending;

    /* Rank 0's. */
    int output_lock;
    struct metrics metrics;
    struct progress progress;
};

/* Runs every step. */
enum status trainer_run(struct trainer *trainer, struct error *error);
