/* One rank of a training run. command.c sets it up and takes it down, origin.c gives it a model to
 * start from, and loop.c runs the steps of step.c. When an elastic job regroups, any of these ends
 * with STATUS_REGROUPED; recovery/regroup.c then goes back to the last whole step, and they run
 * again. */
#pragma once

#include "worker/apps/bert/train/checkpoint/checkpoint.h"
#include "worker/apps/bert/train/exchange/exchange.h"
#include "worker/apps/bert/train/feed.h"
#include "worker/apps/bert/train/modes/local_steps.h"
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
    struct exchange *exchange;       /* NULL unless gradients are summed */
    struct local_steps *local_steps; /* NULL without them */
    struct extras extras;

    struct position position; /* after the last whole step */
    enum model_state model_state;
    bool has_learnt; /* some update was not skipped */
    int skips;       /* in a row, that no loss scale can cure */
    bool lap_unread; /* on the back end's stopwatch */

    struct record records[RECORDS_KEPT];
    int64_t published_step;
    int64_t last_step;  /* unless a signal or --steps ends the run before it */
    int64_t saved_step; /* the one that this rank started from, or last set out to save */
    int stop_signal;    /* that all ranks have agreed to stop for, or 0 */

    bool is_first_leader; /* it was rank 0 when the job began */
    bool has_state;       /* the model and the position are the job's */
    bool is_newcomer;     /* the job is running, and this rank has yet to get its state */
    bool leaves;          /* its machine was told to stop, and the others go on */

    uint64_t run_id;      /* 0 in a job of one */
    uint32_t draft;       /* tells its unfinished checkpoint from those of other ranks */
    bool sees_output;     /* its --output is the folder that rank 0 writes to */
    struct output output; /* rank 0's */
};

static inline struct record *trainer_record(struct trainer *trainer, int64_t step)
{
    return &trainer->records[step % RECORDS_KEPT];
}

/* The record of the last whole step, or NULL if that was made before the job began. */
static inline struct record *trainer_last_record(struct trainer *trainer)
{
    int64_t step = trainer->position.step;
    struct record *record = trainer_record(trainer, step);
    return step > 0 && record->position.step == step ? record : NULL;
}

/* Whether updates are put off. A job of one has no sums to hide. */
static inline bool trainer_overlaps(const struct trainer *trainer)
{
    return trainer->options.overlap && trainer->job.size > 1;
}

static inline void trainer_close_exchange(struct trainer *trainer)
{
    if (trainer->exchange)
        trainer->exchange->ops->close(trainer->exchange);
    trainer->exchange = NULL;
    local_steps_close(trainer->local_steps);
    trainer->local_steps = NULL;
}

static inline struct progress_setup trainer_progress_setup(const struct trainer *trainer)
{
    return (struct progress_setup){trainer->options.steps, trainer->job.size,
                                   trainer->backend->device == BERT_DEVICE_CUDA};
}

static inline struct checkpoint_run trainer_checkpoint_run(struct trainer *trainer)
{
    return (struct checkpoint_run){&trainer->options, &trainer->config, &trainer->feed.training,
                                   trainer->model,    &trainer->extras, trainer->draft};
}

/* For what this rank saves of the last whole step, in the folder that it usually writes to. */
static inline struct checkpoint_order trainer_own_order(const struct trainer *trainer)
{
    const struct output *output = &trainer->output;
    return (struct checkpoint_order){
        .folder = output_is_open(output) ? output->folder : trainer->options.output,
        .kept = trainer->options.keep_checkpoints,
        .rank = trainer->job.rank,
        .run_id = trainer->run_id,
        .position = &trainer->position,
    };
}

/* ---- origin.c ---- */

/* Gives every rank the architecture that rank 0 was asked for. */
enum status origin_configure(struct trainer *trainer, struct error *error);

/* Gives every rank the model and position to start from: those of rank 0's latest checkpoint, the
 * weights of --init-from, or fresh ones. Rank 0 also opens the output. */
enum status origin_start(struct trainer *trainer, struct error *error);

/* After that, once the run's id is known: gives a resumed rank the state that is its own. */
enum status origin_resume_own(struct trainer *trainer, struct error *error);

/* In place of origin_start() in a running job: gives rank 0's state to the newcomers. Every rank
 * calls it, but the others keep their own. */
enum status origin_share(struct trainer *trainer, struct error *error);

/* ---- step.c ---- */

/* Runs the planned passes, starts the gradients' sums, and adds this rank's figures to `record`. An
 * update that was put off is made on the way, layer by layer, and its step becomes whole. */
enum status step_compute(struct trainer *trainer, const struct plan *plan, struct record *record,
                         struct error *error);

/* Only the passes, for asynchronous training. */
enum status step_compute_alone(struct trainer *trainer, const struct plan *plan,
                               struct record *record, struct error *error);

/* Waits for the back end, and gives `record` the scores of its passes. */
enum status step_collect(struct trainer *trainer, struct record *record, struct error *error);

/* Waits for the step's sums and makes its update, so that it is whole. */
enum status step_settle(struct trainer *trainer, struct record *record, struct error *error);

/* ---- loop.c ---- */

/* Called once, when the job has a model to start from. */
enum status trainer_begin(struct trainer *trainer, struct error *error);

/* Reports the latest whole step, unless that has been done. It fails if training has diverged. */
enum status trainer_publish(struct trainer *trainer, struct error *error);

/* Runs until the last step, --stop-after or a signal. */
enum status trainer_run(struct trainer *trainer, struct error *error);

enum status trainer_save(struct trainer *trainer, const struct checkpoint_order *order,
                         struct error *error);

/* Every rank calls it for each checkpoint. */
void trainer_save_own(struct trainer *trainer);
