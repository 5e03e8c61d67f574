/* One rank of a training run. command.c sets it up and takes it down, origin.c gives it a model to
 * start from, and loop.c runs the steps of step.c. */
#pragma once

#include "worker/bert/train/exchange/exchange.h"
#include "worker/bert/train/feed.h"
#include "worker/bert/train/output/output.h"

struct trainer {
    struct train_options options;
    struct job job;
    struct feed feed;
    struct bert_batch held_out_batch;

    struct bert_backend *backend;
    struct bert_config config;
    struct bert_model *model;
    struct exchange *exchange; /* NULL in a job of one */

    struct position position; /* of the model, unless it is torn */
    bool torn;                /* an update has begun, and is not known to be complete */
    bool lap_unread;          /* on the back end's stopwatch */

    /* The latest step and held-out pass. They live here since a sum may be writing to them. */
    struct record record;
    bool record_pending;

    bool terminated;     /* some rank has had SIGTERM, and all know it */
    bool gave_up;        /* a step, since it went on past give_up_time */
    double give_up_time; /* 0 until rank 0 notices its own SIGTERM */
    int64_t saved_step;  /* of the latest checkpoint, or 0 */

    struct output output; /* rank 0's */
};

/* ---- origin.c ---- */

/* Gives every rank the architecture that rank 0 was asked for. */
enum status origin_configure(struct trainer *trainer, struct error *error);

/* Gives every rank the model and position to start from: those of rank 0's latest checkpoint, the
 * weights of --init-from, or fresh ones. Rank 0 also opens the output. */
enum status origin_start(struct trainer *trainer, struct error *error);

/* ---- step.c ---- */

/* Runs the planned passes, starts the gradients' sums, and adds this rank's figures to `sums`. An
 * update that is owed is made on the way, layer by layer. */
enum status step_compute(struct trainer *trainer, const struct plan *plan, struct step_sums *sums,
                         struct error *error);

/* Waits for the back end, and adds its scores to `sums`. If an update has been made, the trainer's
 * record gets its outcome, and the position moves on. */
enum status step_collect(struct trainer *trainer, struct step_sums *sums, struct error *error);

/* Makes the update that is owed for the trainer's record, and completes that record. */
enum status step_settle(struct trainer *trainer, struct error *error);

/* ---- loop.c ---- */

/* Fails if the job has ended, or if SIGTERM has waited too long for the step to end. */
enum status trainer_check_going(struct trainer *trainer, struct error *error);

/* Runs until the last step, --stop-after or SIGTERM. */
enum status trainer_run(struct trainer *trainer, struct error *error);
