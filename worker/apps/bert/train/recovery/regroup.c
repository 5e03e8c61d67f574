#include "worker/apps/bert/train/recovery/regroup.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "worker/apps/bert/train/recovery/signals.h"

/* A regrouping may find ranks at different points of a step's end, but never at different steps. */
struct standing {
    int64_t step, last_step;
    int stop_signal;
    bool has_state, is_first_leader, has_held_out;
};

static enum status compare(struct trainer *trainer, const struct standing *ranks,
                           struct census *census, struct error *error)
{
    *census = (struct census){.is_running = ranks[0].has_state};
    if (!census->is_running && !ranks[0].is_first_leader)
        return FAIL(error, STATUS_MISMATCH,
                    "rank 0 was lost before it had given the others a model to start from; start "
                    "the job again");
    census->has_newcomers = !census->is_running;
    trainer->has_state &= census->is_running;
    trainer->is_newcomer = census->is_running && !trainer->has_state;
    trainer->last_step = ranks[0].last_step;
    trainer->stop_signal = ranks[0].stop_signal;
    for (int rank = 0; rank < trainer->job.size; rank++) {
        const struct standing *other = &ranks[rank];
        census->has_newcomers |= !other->has_state;
        if (!other->has_state || !trainer->has_state)
            continue;
        if (other->step != ranks[0].step)
            return FAIL(error, STATUS_MISMATCH,
                        "rank %d has made %" PRId64 " steps, but rank 0 has made %" PRId64, rank,
                        other->step, ranks[0].step);
        if (!other->has_held_out) /* all measure again, if it is due */
            trainer_record(trainer, other->step)->held_out = (struct scores){0};
    }
    return STATUS_OK;
}

enum status regroup_take_census(struct trainer *trainer, struct census *census, struct error *error)
{
    *census = (struct census){.has_newcomers = true};
    if (!job_is_elastic(&trainer->job))
        return STATUS_OK;
    const struct standing own = {
        .step = trainer->position.step,
        .last_step = trainer->last_step,
        .stop_signal = trainer->stop_signal,
        .has_state = trainer->has_state,
        .is_first_leader = trainer->is_first_leader,
        .has_held_out = record_has_held_out(trainer_record(trainer, trainer->position.step)),
    };
    void *all;
    TRY(job_gather(&trainer->job, &own, sizeof own, &all, error));
    enum status status = compare(trainer, all, census, error);
    free(all);
    return status;
}

/* The report starts the scores from zero again. */
static enum status drop_unfinished_work(struct trainer *trainer, struct error *error)
{
    if (trainer->model_state == MODEL_TORN)
        TRY(bert_model_roll_back(trainer->model, error));
    trainer->model_state = MODEL_WHOLE;
    trainer->lap_unread = false;
    struct bert_report dropped;
    return bert_model_report(trainer->model, &dropped, error);
}

/* The lost rank 0 wrote a step's line before it committed the next, so at most one is missing. */
static enum status take_over_output(struct trainer *trainer, struct error *error)
{
    const struct takeover takeover = {
        .folder = trainer->options.output,
        .overwrites = trainer->options.overwrite,
        .corpus = &trainer->feed.training,
        .run_id = trainer->run_id,
        .step = trainer->position.step,
    };
    const struct progress_setup setup = trainer_progress_setup(trainer);
    TRY(output_take_over(&trainer->output, &takeover, &setup, error));
    fprintf(stderr, "step %" PRId64 "  this is rank 0 now, and writes in %s\n", takeover.step,
            trainer->output.folder);
    const struct record *last = trainer_last_record(trainer);
    bool is_due = last && trainer->published_step == takeover.step;
    return is_due ? output_publish(&trainer->output, last, error) : STATUS_OK;
}

enum status regroup_recover(struct trainer *trainer, struct error *error)
{
    TRY(signals_regroup(&trainer->job, error));
    trainer_close_exchange(trainer);
    trainer->feed.rank = trainer->job.rank;
    trainer->feed.ranks = trainer->output.progress.run.ranks = trainer->job.size;
    if (trainer->model)
        TRY(drop_unfinished_work(trainer, error));
    bool succeeds = trainer->job.rank == 0 && !output_is_open(&trainer->output);
    return succeeds && trainer->has_state ? take_over_output(trainer, error) : STATUS_OK;
}

enum status regroup_find_signalled(struct job *job, struct signalled_machines *signalled,
                                   struct error *error)
{
    const bool own = signals_first() != 0;
    void *all;
    TRY(job_gather(job, &own, sizeof own, &all, error));
    signalled->all = true;
    for (int first = 0; first < job->size; first += job->local_size) {
        bool any = memchr((const bool *)all + first, true, (size_t)job->local_size) != NULL;
        signalled->all &= any;
        if (first == job->rank - job->local_rank)
            signalled->own = any;
    }
    free(all);
    return STATUS_OK;
}
