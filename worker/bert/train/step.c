/* A step's passes and its update. With --overlap the update is put off until the next forward pass
 * needs each layer, so that pass runs while the later layers' gradients are still travelling. */
#include "worker/bert/train/schedule.h"
#include "worker/bert/train/trainer.h"

/* What the model's calls back need. */
struct stepper {
    struct trainer *trainer;
    int64_t step;
    struct step_sums *sums;
};

static void read_lap(struct trainer *trainer, struct step_sums *sums)
{
    if (trainer->lap_unread)
        sums->waiting_seconds += bert_stopwatch_read(trainer->backend);
    trainer->lap_unread = false;
}

/* Each lap is read only at the next, when a GPU has a layer's work to go on with. */
static enum status await_buckets(const struct stepper *stepper, int first, int end,
                                 struct error *error)
{
    struct trainer *trainer = stepper->trainer;
    if (!trainer->exchange)
        return STATUS_OK;
    read_lap(trainer, stepper->sums);
    bert_stopwatch_start(trainer->backend);
    for (int bucket = first; bucket < end; bucket++)
        TRY(trainer->exchange->ops->wait(trainer->exchange, bucket, error));
    bert_stopwatch_stop(trainer->backend);
    trainer->lap_unread = true;
    return STATUS_OK;
}

static struct bert_update begin_update(struct trainer *trainer)
{
    trainer->torn = true;
    return schedule_update(&trainer->options, trainer->position.step);
}

static enum status update_bucket(void *user, const struct bert_bucket *bucket, struct error *error)
{
    const struct stepper *stepper = user;
    TRY(await_buckets(stepper, bucket->index, bucket->index + 1, error));
    const struct bert_update update = begin_update(stepper->trainer);
    return bert_model_update_bucket(stepper->trainer->model, &update, bucket->index, error);
}

static enum status send_bucket(void *user, const struct bert_bucket *bucket, struct error *error)
{
    const struct stepper *stepper = user;
    struct exchange *exchange = stepper->trainer->exchange;
    return exchange->ops->start(exchange, bucket, stepper->step, error);
}

enum status step_collect(struct trainer *trainer, struct step_sums *sums, struct error *error)
{
    struct bert_report report;
    TRY(bert_model_report(trainer->model, &report, error));
    scores_add(&sums->scores, &(struct scores){report.masked, report.next});
    read_lap(trainer, sums);
    if (!trainer->torn)
        return STATUS_OK;
    /* When a job fails, a GPU's stream goes on with wrong sums. */
    if (trainer->backend->device == BERT_DEVICE_CUDA)
        TRY(job_check(gradsum_check(trainer->job.context), error));
    trainer->record.gradient_norm = report.gradient_norm;
    trainer->record.skipped = report.skipped;
    trainer->position = trainer->record.position;
    trainer->torn = false;
    return STATUS_OK;
}

/* A step of many micro-batches can take minutes. Between two of them the model is whole, once an
 * overlapped update has been collected. */
static enum status leave_if_ended(struct trainer *trainer, struct step_sums *sums,
                                  struct error *error)
{
    enum status status = trainer_check_going(trainer, error);
    if (status)
        TRY(step_collect(trainer, sums, error));
    return status;
}

enum status step_compute(struct trainer *trainer, const struct plan *plan, struct step_sums *sums,
                         struct error *error)
{
    struct stepper stepper = {trainer, plan->step, sums};
    bool owed = trainer->position.step < plan->step;
    for (uint64_t i = 0; i < plan->share.micro_batches; i++) {
        const struct bert_batch *batch;
        TRY(loader_take(plan->phase->loader, share_micro_batch(&plan->share, i), &batch, error));
        bool first = i == 0, last = i == plan->share.micro_batches - 1;
        const struct bert_pass pass = {
            .seed = (uint64_t)trainer->options.seed,
            .step = (uint64_t)plan->step,
            .masked_total = plan->masked_total,
            .next_total = plan->next_total,
            .first = first,
            .bucket_needed = first && owed ? update_bucket : NULL,
            .bucket_ready = last && trainer->exchange ? send_bucket : NULL,
            .user = &stepper,
        };
        TRY(bert_model_accumulate(trainer->model, batch, &pass, error));
        sums->sequences += batch->sequence_count;
        sums->tokens += bert_batch_tokens(batch);
        sums->flops += bert_batch_flops(batch, &trainer->config);
        if (!last)
            TRY(leave_if_ended(trainer, sums, error));
    }
    return STATUS_OK;
}

enum status step_settle(struct trainer *trainer, struct error *error)
{
    struct stepper stepper = {trainer, trainer->position.step, &trainer->record.sums};
    int buckets = bert_model_bucket_count(trainer->model);
    if (trainer->options.overlap) {
        for (int i = 0; i < buckets; i++)
            TRY(update_bucket(&stepper, bert_model_bucket(trainer->model, i), error));
    } else {
        TRY(await_buckets(&stepper, 0, buckets, error));
        const struct bert_update update = begin_update(trainer);
        TRY(bert_model_update(trainer->model, &update, error));
    }
    return step_collect(trainer, stepper.sums, error);
}
