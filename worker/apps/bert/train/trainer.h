/* One rank of a training run. command.c sets it up and takes it down, origin.c gives it a model to
 * start from, and loop.c runs the steps of step.c. */
#pragma once

#include "worker/apps/bert/train/checkpoint/checkpoint.h"
#include "worker/apps/bert/train/exchange/exchange.h"
#include "worker/apps/bert/train/feed.h"
#include "worker/apps/bert/train/output/output.h"

enum model_state {
    MODEL_WHOLE,    /* it is that of the trainer's position */
    MODEL_TORN,     /* an overlapped update has begun; the backup is that of the position */
    MODEL_UNUSABLE, /* it must not be saved */
};

/* The last whole step, one whose update is put off, and the one being computed. */
enum {
    RECORDS_KEPT = 3
};

struct trainer {
    struct train_options options;
    struct job job;
    struct feed feed;
    struct bert_batch held_out_batch;

    struct bert_backend *backend;
    struct bert_config config;
    struct bert_model *model;
    struct exchange *exchange; /* NULL in a job of one */

    struct position position; /* after the last whole step */
    enum model_state model_state;
    bool has_learnt; /* some update was not skipped */
    int skips;       /* in a row, that no loss scale can cure */
    bool lap_unread; /* on the back end's stopwatch */

    struct record records[RECORDS_KEPT]; /* sums may be writing to them */
    int64_t published_step;
    int64_t last_step;  /* unless a signal or --steps ends the run before it */
    int64_t saved_step; /* the one that this rank started from, or last set out to save */

    uint64_t run_id;      /* 0 in a job of one */
    bool sees_output;     /* its --output is the folder that rank 0 writes to */
    struct output output; /* rank 0's */
};

static inline struct record *trainer_record(struct trainer *trainer, int64_t step)
{
    return &trainer->records[step % RECORDS_KEPT];
}

/* Whether updates are put off. A job of one has no sums to hide. */
static inline bool trainer_overlaps(const struct trainer *trainer)
{
    return trainer->options.overlap && trainer->job.size > 1;
}

/* ---- origin.c ---- */

/* Gives every rank the architecture that rank 0 was asked for. */
enum status origin_configure(struct trainer *trainer, struct error *error);

/* Gives every rank the model and position to start from: those of rank 0's latest checkpoint, the
 * weights of --init-from, or fresh ones. Rank 0 also opens the output. */
enum status origin_start(struct trainer *trainer, struct error *error);

/* ---- step.c ---- */

/* Runs the planned passes, starts the gradients' sums, and adds this rank's figures to `record`. An
 * update that was put off is made on the way, layer by layer, and its step becomes whole. */
enum status step_compute(struct trainer *trainer, const struct plan *plan, struct record *record,
                         struct error *error);

/* Waits for the back end, and gives `record` the scores of its passes. */
enum status step_collect(struct trainer *trainer, struct record *record, struct error *error);

/* Waits for the step's sums and makes its update, so that it is whole. */
enum status step_settle(struct trainer *trainer, struct record *record, struct error *error);

/* ---- loop.c ---- */

/* Runs until the last step, --stop-after or a signal. */
enum status trainer_run(struct trainer *trainer, struct error *error);

/* A signal that some rank had had by the last whole step, or 0. It is the same on every rank. */
int trainer_stop_signal(const struct trainer *trainer);

enum status trainer_save(struct trainer *trainer, const struct checkpoint_order *order,
                         struct error *error);
