/* The training loop. On a GPU a step waits for the device once, at its end. All that the host has
 * to do in between, it does after enqueuing the backward pass, while the device is busy. */
#include <inttypes.h>
#include <math.h>

#include "common/base/clock.h"
#include "worker/bert/train/trainer.h"

/* This rank's work in a step. */
struct plan {
    int64_t step; /* from 0 */
    struct sample_range share;
    uint64_t micro_batches;
    uint64_t masked_total;
};

/* One of `parts` consecutive parts whose sizes differ by at most one. */
static struct sample_range part_of(struct sample_range whole, uint64_t part, uint64_t parts)
{
    uint64_t from = whole.count * part / parts, to = whole.count * (part + 1) / parts;
    return (struct sample_range){whole.first + from, to - from};
}

static struct sample_range own_share(const struct trainer *trainer, struct sample_range whole)
{
    return part_of(whole, (uint64_t)trainer->job.rank, (uint64_t)trainer->job.size);
}

static enum status fill_micro_batch(struct trainer *trainer, const struct plan *plan,
                                    uint64_t index, struct error *error)
{
    struct source *source = &trainer->training;
    return sampler_fill(&source->sampler, part_of(plan->share, index, plan->micro_batches),
                        &source->batch, error);
}

/* Also fills the step's first micro-batch. A rank with no samples still runs an empty one, to take
 * part in the sums. */
static enum status plan_step(struct trainer *trainer, int64_t step, struct plan *plan,
                             struct error *error)
{
    uint64_t size = (uint64_t)trainer->options.global_batch;
    struct sample_range all = {(uint64_t)step * size, size}, share = own_share(trainer, all);
    *plan = (struct plan){
        .step = step,
        .share = share,
        .micro_batches = max_u64(1, divide_up(share.count, (uint64_t)trainer->micro_batch)),
        .masked_total = sampler_count_masks(&trainer->training.sampler, all),
    };
    return fill_micro_batch(trainer, plan, 0, error);
}

static enum status send_bucket(void *user, const struct bert_bucket *bucket, struct error *error)
{
    struct exchange *exchange = user;
    return exchange->ops->start(exchange, bucket, 0, error);
}

static enum status compute_gradients(struct trainer *trainer, const struct plan *plan,
                                     struct step_sums *sums, struct error *error)
{
    const struct bert_batch *batch = &trainer->training.batch;
    for (uint64_t i = 0; i < plan->micro_batches; i++) {
        if (i > 0)
            TRY(fill_micro_batch(trainer, plan, i, error));
        bool sends = trainer->exchange && i == plan->micro_batches - 1;
        const struct bert_pass pass = {
            .seed = (uint64_t)trainer->options.seed,
            .step = (uint64_t)plan->step,
            .masked_total = plan->masked_total,
            .next_total = (uint64_t)trainer->options.global_batch,
            .first = i == 0,
            .bucket_ready = sends ? send_bucket : NULL,
            .user = trainer->exchange,
        };
        TRY(bert_model_accumulate(trainer->model, batch, &pass, error));
        sums->tokens += bert_batch_tokens(batch);
        sums->flops += bert_batch_flops(batch, &trainer->config);
    }
    return STATUS_OK;
}

/* Every rank sees the same sums, so all stop together when the loss is lost. */
static enum status publish_record(struct trainer *trainer, struct error *error)
{
    const struct record *record = &trainer->record;
    if (!trainer->record_pending)
        return STATUS_OK;
    trainer->record_pending = false;
    TRY(job_finish_sum(&trainer->job, error));
    if (trainer->job.rank == 0) {
        TRY(metrics_write(&trainer->metrics, record, error));
        progress_add(&trainer->progress, record);
    }
    if (isfinite(scores_loss(&record->sums.scores)))
        return STATUS_OK;
    return FAIL(error, STATUS_ARGUMENT,
                "training diverged: the loss of step %" PRId64 " is not finite; lower "
                "--learning-rate or raise --warmup-steps",
                record->step);
}

static enum status await_gradients(struct trainer *trainer, struct error *error)
{
    if (!trainer->exchange)
        return STATUS_OK;
    bert_stopwatch_start(trainer->backend);
    for (int i = 0; i < bert_model_bucket_count(trainer->model); i++)
        TRY(trainer->exchange->ops->wait(trainer->exchange, i, error));
    bert_stopwatch_stop(trainer->backend);
    return STATUS_OK;
}

/* Runs the planned step and leaves its record, with this rank's figures alone. On the way it
 * publishes the step before, whose sums have travelled meanwhile, and plans the next. */
static enum status run_step(struct trainer *trainer, struct plan *plan, struct error *error)
{
    double start = clock_now();
    const struct bert_update update = options_update(&trainer->options, plan->step);
    struct record record = {.step = plan->step + 1, .learning_rate = update.learning_rate};
    TRY(compute_gradients(trainer, plan, &record.sums, error));
    TRY(publish_record(trainer, error));
    TRY(plan_step(trainer, record.step, plan, error));
    TRY(await_gradients(trainer, error));
    TRY(bert_model_update(trainer->model, &update, error));
    struct bert_report report;
    TRY(bert_model_report(trainer->model, &report, error));

    record.sums.scores = (struct scores){report.masked, report.next};
    record.sums.seconds = record.seconds = clock_now() - start;
    record.sums.waiting_seconds = trainer->exchange ? bert_stopwatch_read(trainer->backend) : 0;
    record.gradient_norm = report.gradient_norm;
    record.skipped = report.skipped;
    record.epoch = (double)record.step * (double)trainer->options.global_batch /
                   (double)trainer->training.sampler.passages.count;
    trainer->record = record;
    trainer->record_pending = true;
    return STATUS_OK;
}

/* The same samples every time, shared among the ranks. */
static enum status measure_held_out(struct trainer *trainer, struct error *error)
{
    struct source *source = &trainer->held_out;
    uint64_t count = min_u64(source->sampler.passages.count, trainer->options.held_out_samples);
    struct sample_range share = own_share(trainer, (struct sample_range){0, count});
    uint64_t parts = divide_up(share.count, (uint64_t)trainer->micro_batch);
    for (uint64_t i = 0; i < parts; i++) {
        TRY(sampler_fill(&source->sampler, part_of(share, i, parts), &source->batch, error));
        TRY(bert_model_evaluate(trainer->model, &source->batch, error));
    }
    struct bert_report report;
    TRY(bert_model_report(trainer->model, &report, error));
    struct scores *scores = &trainer->record.held_out;
    *scores = (struct scores){report.masked, report.next};
    TRY(job_start_sum(&trainer->job, scores, sizeof *scores, error));
    return job_finish_sum(&trainer->job, error);
}

enum status trainer_run(struct trainer *trainer, struct error *error)
{
    const struct train_options *options = &trainer->options;
    struct plan plan;
    TRY(plan_step(trainer, 0, &plan, error));
    while (plan.step < options->steps) {
        TRY(run_step(trainer, &plan, error));
        bool last = plan.step == options->steps;
        if (options->held_out && (last || plan.step % options->held_out_every == 0))
            TRY(measure_held_out(trainer, error));
        TRY(job_start_sum(&trainer->job, &trainer->record.sums, sizeof(struct step_sums), error));
    }
    return publish_record(trainer, error);
}
