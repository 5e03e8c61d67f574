/* A step's passes and its update. With --overlap the update is put off until the next forward pass
 * needs each layer, so that pass runs while the later layers' gradients are still travelling.
 *
 * A step is whole once its update has been made from sums that all arrived, and its loss is known.
 * Only then does the position move on. A job may fail at any moment, so the model is either that of
 * the position, or can be rolled back to it. In an elastic job the ranks commit first, so that a
 * step is whole on all of them or on none. */
#include "common/base/clock.h"
#include "worker/apps/bert/model/backend.h"
#include "worker/apps/bert/train/schedule.h"
#include "worker/apps/bert/train/trainer.h"

/* What the model's calls back need. */
struct stepper {
    struct trainer *trainer;
    struct record *record;
    int updated; /* buckets, of the update that was put off */
    bool update_failed;
    bool is_alone; /* no update is ever put off, and another thread has the position */
};

static void read_lap(struct trainer *trainer, struct record *record)
{
    if (trainer->lap_unread)
        record->times.waiting_seconds += bert_stopwatch_read(trainer->backend);
    trainer->lap_unread = false;
}

/* Each lap is read only at the next, when a GPU has a layer's work to go on with. */
static enum status await_buckets(struct trainer *trainer, struct record *record, int first, int end,
                                 struct error *error)
{
    if (!trainer->exchange)
        return STATUS_OK;
    read_lap(trainer, record);
    bert_stopwatch_start(trainer->backend);
    for (int bucket = first; bucket < end; bucket++)
        TRY(trainer->exchange->ops->wait(trainer->exchange, bucket, error));
    bert_stopwatch_stop(trainer->backend);
    trainer->lap_unread = true;
    return STATUS_OK;
}

/* Makes the next step whole, once all of its update is on the back end. */
static enum status advance(struct trainer *trainer, struct error *error)
{
    struct bert_report report;
    TRY(bert_model_report(trainer->model, &report, error));
    struct record *record = trainer_record(trainer, trainer->position.step + 1);
    record->gradient_norm = report.gradient_norm;
    record->skipped = report.skipped;
    record->loss_scale = report.optimizer.loss_scale;
    trainer->has_learnt |= !report.skipped || report.optimizer.last_norm > 0;
    if (trainer->exchange && trainer->exchange->ops->keep && !report.skipped)
        trainer->exchange->ops->keep(trainer->exchange);
    trainer->position = record->position;
    trainer->model_state = MODEL_WHOLE;
    return STATUS_OK;
}

/* AdamW divides by a gradient's size, so a wire format's noise would shorten its steps. */
static struct bert_update next_update(const struct trainer *trainer)
{
    struct bert_update update = schedule_update(&trainer->options, trainer->position.step);
    const struct job *job = &trainer->job;
    int roundings =
        trainer->exchange ? 1 + (job->local_size > 1) + (job->size > job->local_size) : 0;
    double gain = feedback_noise_gain((enum wire_format)trainer->options.wire, roundings);
    update.clip_norm *= gain;
    if (update.optimizer == BERT_ADAMW) {
        update.learning_rate *= gain;
        update.weight_decay /= gain;
    }
    return update;
}

/* Takes the update that was put off up to the bucket `end`. */
static enum status update_up_to(struct stepper *stepper, int end, struct error *error)
{
    struct trainer *trainer = stepper->trainer;
    const struct bert_update update = next_update(trainer);
    for (int *bucket = &stepper->updated; *bucket < end; ++*bucket) {
        TRY(await_buckets(trainer, stepper->record, *bucket, *bucket + 1, error));
        trainer->model_state = MODEL_TORN;
        TRY(bert_model_update_bucket(trainer->model, &update, *bucket, error));
    }
    if (end < bert_model_bucket_count(trainer->model))
        return STATUS_OK;
    TRY(job_finish_sums(&trainer->job, error));
    TRY(job_commit(&trainer->job, error));
    return advance(trainer, error);
}

/* On the CPU even one micro-batch can take minutes. */
static enum status leave_if_ended(void *user, const struct bert_bucket *bucket, struct error *error)
{
    (void)bucket;
    const struct stepper *stepper = user;
    return job_check_going(&stepper->trainer->job, error);
}

static enum status update_bucket(void *user, const struct bert_bucket *bucket, struct error *error)
{
    struct stepper *stepper = user;
    TRY(leave_if_ended(user, bucket, error));
    enum status status = update_up_to(stepper, bucket->index + 1, error);
    stepper->update_failed = status != STATUS_OK;
    return status;
}

static enum status send_bucket(void *user, const struct bert_bucket *bucket, struct error *error)
{
    const struct stepper *stepper = user;
    struct exchange *exchange = stepper->trainer->exchange;
    return exchange->ops->start(exchange, bucket, stepper->record->position.step - 1, error);
}

static enum status run_passes(struct stepper *stepper, const struct plan *plan, struct error *error)
{
    struct trainer *trainer = stepper->trainer;
    struct step_sums *sums = &stepper->record->sums;
    for (uint64_t i = 0; i < plan->share.micro_batches; i++) {
        const struct bert_batch *batch;
        TRY(loader_take(plan->phase->loader, share_micro_batch(&plan->share, i), &batch, error));
        bool owed = !stepper->is_alone && trainer->position.step < plan->step;
        bool last = i == plan->share.micro_batches - 1;
        const struct bert_pass pass = {
            .seed = (uint64_t)trainer->options.seed,
            .step = (uint64_t)plan->step,
            .masked_total = plan->masked_total,
            .next_total = plan->next_total,
            .first = i == 0,
            .bucket_needed = owed ? update_bucket : leave_if_ended,
            .bucket_ready = last && trainer->exchange ? send_bucket : leave_if_ended,
            .user = stepper,
        };
        TRY(bert_model_accumulate(trainer->model, batch, &pass, error));
        sums->sequences += batch->sequence_count;
        sums->tokens += bert_batch_tokens(batch);
        sums->flops += bert_batch_flops(batch, &trainer->config);
    }
    return STATUS_OK;
}

enum status step_compute(struct trainer *trainer, const struct plan *plan, struct record *record,
                         struct error *error)
{
    struct stepper stepper = {.trainer = trainer, .record = record};
    enum status status = run_passes(&stepper, plan, error);
    /* This step is lost, but the sums of the one before may all have arrived. An elastic job
     * could no longer commit them. */
    if (status && trainer->position.step < plan->step && !stepper.update_failed &&
        !job_is_elastic(&trainer->job))
        update_up_to(&stepper, bert_model_bucket_count(trainer->model), &(struct error){0});
    return status;
}

enum status step_compute_alone(struct trainer *trainer, const struct plan *plan,
                               struct record *record, struct error *error)
{
    struct stepper stepper = {.trainer = trainer, .record = record, .is_alone = true};
    return run_passes(&stepper, plan, error);
}

enum status step_collect(struct trainer *trainer, struct record *record, struct error *error)
{
    struct bert_report report;
    TRY(bert_model_report(trainer->model, &report, error));
    record->sums.scores = (struct scores){report.masked, report.next};
    read_lap(trainer, record);
    return STATUS_OK;
}

/* With --overlap it goes by buckets here too, since that clips differently. */
static enum status update_all(struct trainer *trainer, struct error *error)
{
    const struct bert_update update = next_update(trainer);
    if (!trainer->options.overlap)
        return bert_model_update(trainer->model, &update, error);
    for (int i = 0; i < bert_model_bucket_count(trainer->model); i++)
        TRY(bert_model_update_bucket(trainer->model, &update, i, error));
    return STATUS_OK;
}

static enum status await_fragment(struct trainer *trainer, struct record *record,
                                  struct error *error)
{
    double start = clock_now();
    TRY(local_steps_await(trainer->local_steps, error));
    record->times.waiting_seconds += clock_now() - start;
    return STATUS_OK;
}

enum status step_settle(struct trainer *trainer, struct record *record, struct error *error)
{
    bool has_turn = local_steps_has_turn(trainer->local_steps, record->position.step);
    if (has_turn)
        TRY(await_fragment(trainer, record, error));
    TRY(await_buckets(trainer, record, 0, bert_model_bucket_count(trainer->model), error));
    TRY(job_finish_sums(&trainer->job, error));
    TRY(job_commit(&trainer->job, error));
    trainer->model_state = MODEL_UNUSABLE; /* only the device can fail from here on */
    TRY(update_all(trainer, error));
    if (has_turn)
        TRY(local_steps_turn(trainer->local_steps, record->position.step, error));
    read_lap(trainer, record);
    return advance(trainer, error);
}
