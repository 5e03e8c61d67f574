/* The training loop, and what happens between steps. On a GPU a step waits for the device once, at
 * its end. All that the host has to do in between, it does after enqueuing the backward pass. */
#include <inttypes.h>
#include <math.h>
#include <signal.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "worker/bert/train/checkpoint/checkpoint.h"
#include "worker/bert/train/schedule.h"
#include "worker/bert/train/trainer.h"

/* Of the 30 s that Kubernetes and Slurm leave after SIGTERM, most must go to the save. */
#define SIGTERM_PATIENCE 5.0

static volatile sig_atomic_t had_sigterm;

static void note_sigterm(int number)
{
    (void)number;
    had_sigterm = 1;
}

enum status trainer_check_going(struct trainer *trainer, struct error *error)
{
    TRY(job_check(gradsum_check(trainer->job.context), error));
    if (!had_sigterm || trainer->job.rank != 0)
        return STATUS_OK;
    if (trainer->give_up_time == 0)
        trainer->give_up_time = clock_now() + SIGTERM_PATIENCE;
    trainer->gave_up = clock_now() >= trainer->give_up_time;
    if (!trainer->gave_up)
        return STATUS_OK;
    return FAIL(error, STATUS_ABORTED,
                "a step was still unfinished %.0f s after SIGTERM; add --resume to go on",
                SIGTERM_PATIENCE);
}

/* Every rank sees the same sums, so all stop together after SIGTERM or when the loss is lost. */
static enum status publish_record(struct trainer *trainer, struct error *error)
{
    const struct record *record = &trainer->record;
    if (!trainer->record_pending)
        return STATUS_OK;
    trainer->record_pending = false;
    TRY(job_finish_sum(&trainer->job, error));
    trainer->terminated |= record->sums.sigterms > 0;
    if (trainer->job.rank == 0)
        TRY(output_publish(&trainer->output, record, error));
    if (isfinite(scores_loss(&record->sums.scores)))
        return STATUS_OK;
    return FAIL(error, STATUS_ARGUMENT,
                "training diverged: the loss of step %" PRId64 " is not finite; lower "
                "--learning-rate or raise --warmup-steps",
                record->position.step);
}

/* The same samples every time, shared among the ranks. */
static enum status measure_held_out(struct trainer *trainer, const struct phase *phase,
                                    struct error *error)
{
    uint64_t count = min_u64(phase->held_out.passages.count, trainer->options.held_out_samples);
    struct share share = feed_share(&trainer->feed, phase, (struct sample_range){0, count});
    struct bert_batch *batch = &trainer->held_out_batch;
    for (uint64_t i = 0; i < share.micro_batches; i++) {
        TRY(sampler_fill(&phase->held_out, share_micro_batch(&share, i), batch, error));
        TRY(bert_model_evaluate(trainer->model, batch, error));
    }
    struct bert_report report;
    TRY(bert_model_report(trainer->model, &report, error));
    struct scores *scores = &trainer->record.held_out;
    *scores = (struct scores){report.masked, report.next};
    TRY(job_start_sum(&trainer->job, scores, sizeof *scores, error));
    return job_finish_sum(&trainer->job, error);
}

static enum status save_checkpoint(struct trainer *trainer, struct error *error)
{
    trainer->saved_step = trainer->position.step;
    if (trainer->job.rank != 0)
        return STATUS_OK;
    const struct checkpoint_run run = {&trainer->options, &trainer->config, &trainer->feed.training,
                                       trainer->model};
    TRY(output_flush(&trainer->output, error));
    return checkpoint_save(&run, &trainer->position, error);
}

/* What a step ends with. Each needs the step's update to have been made. */
struct chores {
    bool measures, saves, ends;
};

static struct chores chores_after(const struct trainer *trainer, int64_t step, int64_t end)
{
    const struct train_options *o = &trainer->options;
    bool last = step == o->steps, stops = !last && (step == end || trainer->terminated);
    return (struct chores){
        .measures = o->held_out && (last || step % o->held_out_every == 0),
        .saves = stops || (o->checkpoint_every > 0 && (last || step % o->checkpoint_every == 0)),
        .ends = last || stops,
    };
}

/* Runs the planned step, and leaves its record being summed. On the way it publishes the step
 * before, whose figures have travelled meanwhile, and plans the next. */
static enum status run_step(struct trainer *trainer, struct plan *plan, int64_t end,
                            struct chores *chores, struct error *error)
{
    double start = clock_now();
    const struct phase *phase = plan->phase;
    struct record *record = &trainer->record;
    struct record begun = {
        .position = plan->after,
        .steps_left = feed_steps_left(&trainer->feed, plan),
        .learning_rate = schedule_update(&trainer->options, plan->step).learning_rate,
    };
    TRY(step_compute(trainer, plan, &begun.sums, error));
    *plan = feed_plan(&trainer->feed, &begun.position);
    if (trainer->options.overlap)
        TRY(step_collect(trainer, &begun.sums, error));
    TRY(publish_record(trainer, error));
    *record = begun;

    *chores = chores_after(trainer, record->position.step, end);
    if (!trainer->options.overlap || chores->measures || chores->saves || chores->ends)
        TRY(step_settle(trainer, error));
    record->sums.seconds = record->seconds = clock_now() - start;
    if (chores->measures)
        TRY(measure_held_out(trainer, phase, error));
    record->sums.sigterms = had_sigterm;
    TRY(job_start_sum(&trainer->job, &record->sums, sizeof record->sums, error));
    trainer->record_pending = true;
    return STATUS_OK;
}

static enum status run_steps(struct trainer *trainer, struct error *error)
{
    int64_t stop_after = trainer->options.stop_after;
    int64_t end = stop_after ? trainer->position.step + stop_after : trainer->options.steps;
    struct plan plan = feed_plan(&trainer->feed, &trainer->position);
    struct chores chores = {.ends = plan.step == trainer->options.steps};
    while (!chores.ends) {
        TRY(run_step(trainer, &plan, end, &chores, error));
        if (chores.saves || chores.ends)
            TRY(publish_record(trainer, error));
        if (chores.saves)
            TRY(save_checkpoint(trainer, error));
        chores.ends |= chores.saves && trainer->terminated;
    }
    return STATUS_OK;
}

/* Every rank has the whole model, so losing the others need not lose the steps since the latest
 * checkpoint. This also serves when SIGTERM has reached the scheduler, which ends the job at once,
 * and when rank 0 has given up a long step. */
static void salvage(struct trainer *trainer, enum status cause)
{
    bool lost_others = cause == STATUS_PEER || cause == STATUS_ABORTED || cause == STATUS_TIMEOUT;
    bool wanted = had_sigterm || trainer->options.checkpoint_every > 0;
    if (!lost_others || !wanted || trainer->job.rank != 0 || trainer->torn ||
        trainer->position.step == trainer->saved_step)
        return;
    struct error error;
    bool complete = trainer->record.position.step == trainer->position.step;
    if (complete && publish_record(trainer, &error) == STATUS_ARGUMENT)
        return;
    if (save_checkpoint(trainer, &error) != STATUS_OK)
        log_warning("%s", error.message);
}

enum status trainer_run(struct trainer *trainer, struct error *error)
{
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = note_sigterm, .sa_flags = SA_RESTART},
              NULL);
    enum status status = run_steps(trainer, error);
    salvage(trainer, status);
    return status;
}
