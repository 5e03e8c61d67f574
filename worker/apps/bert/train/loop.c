/* The training loop, and what happens between steps. All that the host has to do for a step, it
 * does after enqueuing the backward pass, while a GPU is busy. */
#include <inttypes.h>
#include <math.h>

#include "common/base/clock.h"
#include "worker/apps/bert/train/checkpoint/own_state.h"
#include "worker/apps/bert/train/checkpoint/storage.h"
#include "worker/apps/bert/train/modes/asynchronous.h"
#include "worker/apps/bert/train/ranks/drift.h"
#include "worker/apps/bert/train/recovery/regroup.h"
#include "worker/apps/bert/train/recovery/signals.h"
#include "worker/apps/bert/train/schedule.h"
#include "worker/apps/bert/train/trainer.h"

enum {
    MOST_SKIPS_IN_A_ROW = 10
};

/* For a fault that every rank finds at the same point. The barrier lets each find it before another
 * ends the job, so that none takes its model for one to be rescued. */
static void condemn_model(struct trainer *trainer)
{
    struct error ignored;
    trainer->model_state = MODEL_UNUSABLE;
    job_barrier(&trainer->job, &ignored);
}

static enum status check_loss(struct trainer *trainer, const struct record *record,
                              struct error *error)
{
    if (isfinite(scores_loss(&record->sums.scores)))
        return STATUS_OK;
    condemn_model(trainer);
    return FAIL(error, STATUS_ARGUMENT,
                "training diverged: the loss of step %" PRId64 " is not finite; lower "
                "--learning-rate or raise --warmup-steps",
                record->position.step);
}

/* A skip does not count while fp16's loss scale can still fall, since that may cure it. */
static enum status check_skips(struct trainer *trainer, const struct record *record,
                               struct error *error)
{
    int64_t step = record->position.step;
    trainer->skips = record->skipped && record->loss_scale == 1 ? trainer->skips + 1 : 0;
    bool ends =
        step == trainer->options.steps || (step == trainer->last_step && trainer->skips > 0);
    bool ends_untrained = ends && !trainer->has_learnt;
    if (trainer->skips < MOST_SKIPS_IN_A_ROW && !ends_untrained)
        return STATUS_OK;
    const char *remedy = "lower --learning-rate, or check the first weights";
    if (record->loss_scale > 1)
        remedy = "fp16 needs more --steps to find its loss scale";
    else if (trainer->options.wire == GRADSUM_WIRE_FP16)
        remedy = "--wire fp16 holds nothing above 65504, so try --wire bf16";
    return FAIL(error, STATUS_ARGUMENT,
                "the updates of steps %" PRId64 " to %" PRId64 " were all skipped, since their "
                "gradients were not finite; %s",
                trainer->has_learnt ? step - trainer->skips + 1 : 1, step, remedy);
}

enum status trainer_publish(struct trainer *trainer, struct error *error)
{
    const struct record *record = trainer_record(trainer, trainer->position.step);
    if (trainer->published_step == trainer->position.step)
        return STATUS_OK;
    TRY(job_finish_sums(&trainer->job, error));
    trainer->published_step = trainer->position.step;
    if (trainer->job.rank == 0)
        TRY(output_publish(&trainer->output, record, error));
    TRY(check_loss(trainer, record, error));
    return check_skips(trainer, record, error);
}

/* The same samples every time, shared among the ranks. */
static enum status measure_held_out(struct trainer *trainer, struct error *error)
{
    const struct phase *phase = feed_phase(&trainer->feed, trainer->position.step - 1);
    uint64_t count = min_u64(phase->held_out.passages.count, trainer->options.held_out_samples);
    struct share share = feed_share(&trainer->feed, phase, (struct sample_range){0, count});
    struct bert_batch *batch = &trainer->held_out_batch;
    for (uint64_t i = 0; i < share.micro_batches; i++) {
        TRY(job_check_going(&trainer->job, error));
        TRY(sampler_fill(&phase->held_out, share_micro_batch(&share, i), batch, error));
        TRY(bert_model_evaluate(trainer->model, batch, error));
    }
    struct bert_report report;
    TRY(bert_model_report(trainer->model, &report, error));
    struct scores scores = {report.masked, report.next};
    TRY(job_start_sum(&trainer->job, &scores, sizeof scores, error));
    TRY(job_finish_sums(&trainer->job, error));
    trainer_record(trainer, trainer->position.step)->held_out = scores;
    return STATUS_OK;
}

static enum status check_drift(struct trainer *trainer, struct error *error)
{
    struct error found;
    TRY(drift_find(&trainer->job, trainer->model, &trainer->extras, &found, error));
    if (!found.status)
        return STATUS_OK;
    condemn_model(trainer);
    return FAIL(error, found.status,
                "the ranks' weights have drifted apart: after step %" PRId64 ", %s; check those "
                "machines' hardware, and go on from the latest checkpoint with --resume",
                trainer->position.step, found.message);
}

enum status trainer_save(struct trainer *trainer, const struct checkpoint_order *order,
                         struct error *error)
{
    const struct checkpoint_run run = trainer_checkpoint_run(trainer);
    return checkpoint_save(&run, order, error);
}

void trainer_save_own(struct trainer *trainer)
{
    const struct checkpoint_run run = trainer_checkpoint_run(trainer);
    const struct checkpoint_order order = trainer_own_order(trainer);
    own_state_save(&run, &order);
}

static enum status save_checkpoint(struct trainer *trainer, struct error *error)
{
    bool is_futile = trainer->skips > 0 && !trainer->has_learnt;
    if (is_futile)
        return STATUS_OK;
    if (trainer->job.rank != 0) {
        trainer_save_own(trainer);
        return STATUS_OK;
    }
    TRY(output_flush(&trainer->output, error));
    trainer->saved_step = trainer->position.step;
    TRY(output_follow(&trainer->output, error));
    trainer_save_own(trainer);
    const struct checkpoint_order order = trainer_own_order(trainer);
    return trainer_save(trainer, &order, error);
}

/* A signal that some rank had had by the last whole step, or 0. It is the same on every rank. */
static int reported_signal(const struct trainer *trainer)
{
    const struct record *record = &trainer->records[trainer->position.step % RECORDS_KEPT];
    for (int number = 1; number < SIGNAL_LIMIT; number++) {
        if (record->sums.signals[number] > 0)
            return number;
    }
    return 0;
}

/* What a step ends with. Each needs the step to be whole. */
struct step_end {
    bool measures, compares, saves, ends;
};

static struct step_end step_end_of(const struct trainer *trainer, int64_t step)
{
    const struct train_options *o = &trainer->options;
    bool last = step == o->steps;
    bool stops = !last && (step == trainer->last_step || trainer->stop_signal);
    bool saves = stops || (o->checkpoint_every > 0 && (last || step % o->checkpoint_every == 0));
    return (struct step_end){
        .measures = options_measure_after(o, step),
        .compares = saves || last || drift_check_is_due(step),
        .saves = saves,
        .ends = last || stops,
    };
}

static bool has_work_after(const struct trainer *trainer, int64_t step)
{
    struct step_end due = step_end_of(trainer, step);
    return due.measures || due.compares || reported_signal(trainer) ||
           local_steps_has_turn(trainer->local_steps, step);
}

static enum status merge_if_finished(struct trainer *trainer, struct error *error)
{
    bool is_due = trainer->local_steps && trainer->position.step == trainer->options.steps;
    return is_due ? local_steps_merge(trainer->local_steps, error) : STATUS_OK;
}

static enum status end_step(struct trainer *trainer, struct step_end due, struct error *error)
{
    TRY(merge_if_finished(trainer, error));
    if (due.measures)
        TRY(measure_held_out(trainer, error));
    TRY(trainer_publish(trainer, error));
    if (due.compares)
        TRY(check_drift(trainer, error));
    if (due.ends)
        signals_release_job();
    return due.saves ? save_checkpoint(trainer, error) : STATUS_OK;
}

/* Runs the planned step, which is then whole unless its update is put off. On the way it plans the
 * next, and publishes the one before, whose times have travelled meanwhile. */
static enum status run_step(struct trainer *trainer, struct plan *plan, struct error *error)
{
    double start = clock_now();
    struct record *record = trainer_record(trainer, plan->after.step);
    *record = (struct record){
        .position = plan->after,
        .steps_left = feed_steps_left(&trainer->feed, plan),
        .learning_rate = schedule_update(&trainer->options, plan->step).learning_rate,
    };
    if (trainer->local_steps)
        TRY(local_steps_send(trainer->local_steps, plan->step, error));
    TRY(step_compute(trainer, plan, record, error));
    *plan = feed_plan(&trainer->feed, &record->position);
    TRY(trainer_publish(trainer, error));
    TRY(step_collect(trainer, record, error));
    record->sums.signals[signals_first()] = 1;
    TRY(job_start_sum(&trainer->job, &record->sums, sizeof record->sums, error));

    /* The copy is made while the embeddings' gradients travel, which the next pass must await. */
    if (trainer_overlaps(trainer) && !has_work_after(trainer, record->position.step))
        TRY(bert_model_back_up(trainer->model, error));
    else
        TRY(step_settle(trainer, record, error));
    record->times.seconds = record->seconds = clock_now() - start;
    return job_start_sum(&trainer->job, &record->times, sizeof record->times, error);
}

/* A job that failed may have left the line of its checkpoint's step unwritten. */
static enum status complete_metrics(struct trainer *trainer, struct error *error)
{
    struct metrics *metrics = &trainer->output.metrics;
    int64_t step = trainer->position.step;
    char checkpoint[PATH_MAX];
    TRY(storage_path(checkpoint, trainer->options.output, step, error));
    bool leads = trainer->job.rank == 0, missing = leads && metrics_lack(metrics, checkpoint, step);
    TRY(job_broadcast(&trainer->job, &missing, sizeof missing, error));
    if (!missing)
        return STATUS_OK;
    if (options_measure_after(&trainer->options, step))
        TRY(measure_held_out(trainer, error));
    const struct scores *held_out = &trainer_record(trainer, step)->held_out;
    return leads ? metrics_restore(metrics, checkpoint, step, held_out, error) : STATUS_OK;
}

enum status trainer_begin(struct trainer *trainer, struct error *error)
{
    const struct train_options *options = &trainer->options;
    int64_t first = trainer->published_step = trainer->position.step;
    trainer->last_step = options->stop_after ? first + options->stop_after : options->steps;
    return first > 0 ? complete_metrics(trainer, error) : STATUS_OK;
}

/* A signal stops the run, unless the job is elastic and some machine has had none. Those that have
 * then leave, after a commit by which all of a machine's ranks do so or none. */
static enum status end_signalled_step(struct trainer *trainer, struct error *error)
{
    struct signalled_machines signalled = {.all = true, .own = true};
    if (job_is_elastic(&trainer->job))
        TRY(regroup_find_signalled(&trainer->job, &signalled, error));
    if (signalled.all)
        trainer->stop_signal = reported_signal(trainer);
    struct step_end due = step_end_of(trainer, trainer->position.step);
    TRY(end_step(trainer, due, error));
    if (due.ends)
        return STATUS_OK;
    TRY(job_commit(&trainer->job, error));
    trainer->leaves = signalled.own;
    return STATUS_OK;
}

/* The commit ends when the job regroups, with enough machines or with fewer still. */
static enum status await_replacements(struct trainer *trainer, struct error *error)
{
    if (trainer_last_record(trainer))
        TRY(save_checkpoint(trainer, error));
    return job_commit(&trainer->job, error);
}

static bool is_over(const struct trainer *trainer)
{
    return trainer->leaves || step_end_of(trainer, trainer->position.step).ends;
}

static enum status end_whole_step(struct trainer *trainer, struct error *error)
{
    if (reported_signal(trainer))
        return end_signalled_step(trainer, error);
    return end_step(trainer, step_end_of(trainer, trainer->position.step), error);
}

static enum status run_steps(struct trainer *trainer, struct error *error)
{
    struct plan plan = feed_plan(&trainer->feed, &trainer->position);
    while (!is_over(trainer)) {
        TRY(run_step(trainer, &plan, error));
        if (trainer->position.step == plan.step && has_work_after(trainer, plan.step))
            TRY(end_whole_step(trainer, error));
    }
    return STATUS_OK;
}

/* The ranks meet only where a step ends with work, for which they need equal weights. */
static enum status run_asynchronously(struct trainer *trainer, struct error *error)
{
    while (!is_over(trainer)) {
        int64_t meeting = trainer->position.step + 1;
        while (!has_work_after(trainer, meeting))
            meeting++;
        TRY(asynchronous_run(trainer, meeting, error));
        TRY(end_whole_step(trainer, error));
    }
    return STATUS_OK;
}

enum status trainer_run(struct trainer *trainer, struct error *error)
{
    if (trainer->local_steps)
        TRY(local_steps_begin(trainer->local_steps, error));
    const struct record *last = trainer_last_record(trainer);
    if (last) { /* a regrouping may have cut its end short */
        struct step_end due = step_end_of(trainer, trainer->position.step);
        due.measures &= !record_has_held_out(last);
        TRY(end_step(trainer, due, error));
    } else {
        TRY(merge_if_finished(trainer, error)); /* it may have been rescued just before that */
    }
    while (!is_over(trainer) && trainer->job.size < trainer->job.min_size)
        TRY(await_replacements(trainer, error));
    return trainer->job.max_staleness ? run_asynchronously(trainer, error)
                                      : run_steps(trainer, error);
}
