/* `gradsum-bert train`: sets a rank up, runs it, saves the model and leaves the job. The rank joins
 * before anything else can fail, so that the others learn why it did. */
#include <inttypes.h>
#include <string.h>

#include "common/base/log.h"
#include "worker/apps/bert/commands.h"
#include "worker/apps/bert/hub/export.h"
#include "worker/apps/bert/model/backend.h"
#include "worker/apps/bert/train/ranks/resources.h"
#include "worker/apps/bert/train/recovery/detach.h"
#include "worker/apps/bert/train/recovery/rescue.h"
#include "worker/apps/bert/train/recovery/signals.h"
#include "worker/apps/bert/train/trainer.h"

/* The library sends its own memory without a copy, and frees it when the rank leaves the job. */
static enum status allocate_gradients(void *context, uint64_t bytes, void **memory,
                                      struct error *error)
{
    return job_check(gradsum_alloc(context, bytes, memory), error);
}

static enum status open_backend(struct trainer *trainer, struct error *error)
{
    struct rank_resources resources;
    TRY(rank_resources_find(&trainer->job, &resources, error));
    struct bert_backend_options options = {
        .device = trainer->options.device,
        .precision = trainer->options.precision,
        .local_rank = trainer->job.local_rank,
        .local_size = trainer->job.local_size,
        .cores = resources.cores,
        .memory_bytes = resources.memory_bytes,
        .uses_graphs = trainer->options.cuda_graphs,
        .fuses_gelu = trainer->options.fused_gelu,
        .keeps_backup = trainer_overlaps(trainer),
    };
    if (trainer->job.size > 1)
        options.gradient_allocator =
            (struct bert_allocator){allocate_gradients, trainer->job.context};
    return bert_backend_open(&options, &trainer->backend, error);
}

static enum status agree(struct trainer *trainer, struct error *error)
{
    const struct corpus *corpus = &trainer->feed.training, *held_out = &trainer->feed.held_out;
    char terms[JOB_TERMS_SIZE] = "";
    snprintf(terms, sizeof terms,
             "gradsum-bert " GRADSUM_VERSION_STRING "\n"
             "a vocabulary of %" PRIu32 " %s tokens (digest %016" PRIx64 ")\n"
             "--data of %" PRIu64 " tokens (digest %016" PRIx64 ")\n"
             "--held-out of %" PRIu64 " tokens (digest %016" PRIx64 ")\n"
             "--device %s\n--precision %s\n",
             corpus->vocabulary.size, corpus->vocabulary.normalizer.cased ? "cased" : "uncased",
             corpus->vocabulary_digest, corpus->token_count, corpus->digest, held_out->token_count,
             held_out->digest, bert_device_names[trainer->backend->device],
             bert_precision_names[trainer->backend->precision]);
    options_describe(&trainer->options, terms + strlen(terms), sizeof terms - strlen(terms));
    return job_agree(&trainer->job, terms, error);
}

/* One model serves both phases, so that a second phase that does not fit fails at the start. */
static enum status create_model_within(struct trainer *trainer, int most, struct error *error)
{
    struct bert_limits limits = feed_fit(&trainer->feed, most);
    TRY(bert_model_create(trainer->backend, &trainer->config, &limits, &trainer->model, error));
    return bert_batch_init(&trainer->held_out_batch, &limits, error);
}

static enum status create_model(struct trainer *trainer, struct error *error)
{
    const struct train_options *options = &trainer->options;
    if (options->micro_batch)
        return create_model_within(trainer, (int)options->micro_batch, error);
    int most = options_usual_micro_batch(options, &trainer->config, trainer->backend->device);
    for (;; most /= 2) {
        enum status status = create_model_within(trainer, most, error);
        if (status != STATUS_MEMORY || trainer->model || most == 1)
            return status;
    }
}

static enum status open_exchange(struct trainer *trainer, struct error *error)
{
    const struct train_options *options = &trainer->options;
    if (trainer->job.size == 1)
        return STATUS_OK;
    const struct exchange_setup setup = {&trainer->job,
                                         trainer->backend,
                                         trainer->model,
                                         options->wire,
                                         options->order == ORDER_FIFO,
                                         options->comm};
    return exchange_for(setup.comm)->open(&setup, &trainer->exchange, error);
}

static void announce_phase(const struct trainer *trainer, const struct phase *phase, int64_t steps)
{
    double batch = (double)phase->global_batch, samples = (double)phase->training.passages.count;
    int ranks = trainer->job.size;
    fprintf(
        stderr,
        "batch: %.0f sequences of up to %d tokens a step; %d process%s, each taking up to %" PRIu64
        " in micro-batches of %d\n",
        batch, phase->training.settings.sequence_length, ranks, ranks == 1 ? "" : "es",
        divide_up(phase->global_batch, (uint64_t)ranks), phase->micro_batch);
    fprintf(stderr,
            "data:  %" PRIu64 " tokens in %.0f sequences; an epoch is %.1f steps, so %" PRId64
            " steps are %.2f epochs\n",
            trainer->feed.training.token_count, samples, samples / batch, steps,
            (double)steps * batch / samples);
}

static void announce(const struct trainer *trainer)
{
    const struct feed *feed = &trainer->feed;
    double parameters = 0;
    for (int i = 0; i < bert_model_parameter_count(trainer->model); i++)
        parameters += (double)bert_model_parameter(trainer->model, i)->count;
    fprintf(stderr, "model: BERT with %d layers of width %d, %.1f million parameters, on %s\n",
            trainer->config.num_hidden_layers, trainer->config.hidden_size, parameters / 1e6,
            trainer->backend->description);
    announce_phase(trainer, &feed->phases[0], feed->first_phase_steps);
    if (feed->phase_count == 1)
        return;
    fprintf(stderr, "then, from step %" PRId64 ":\n", feed->first_phase_steps + 1);
    announce_phase(trainer, &feed->phases[1], feed->steps - feed->first_phase_steps);
}

static bool is_finished(const struct trainer *trainer)
{
    return trainer->position.step == trainer->options.steps;
}

static enum status conclude(struct trainer *trainer, struct error *error)
{
    if (!is_finished(trainer)) {
        printf("stopped after %" PRId64 " of %" PRId64 " steps; add --resume to go on\n",
               trainer->position.step, trainer->options.steps);
        return STATUS_OK;
    }
    TRY(output_follow(&trainer->output, error));
    const char *folder = trainer->output.folder;
    TRY(export_model(folder, trainer->model, &trainer->config, &trainer->feed.training, error));
    printf("saved the model in %s after %" PRId64 " steps\n", folder, trainer->options.steps);
    return STATUS_OK;
}

static enum status train(struct trainer *trainer, struct error *error)
{
    bool leads = trainer->job.rank == 0;
    TRY(feed_open(&trainer->feed, &trainer->options, trainer->job.rank, trainer->job.size, error));
    TRY(open_backend(trainer, error));
    TRY(origin_configure(trainer, error));
    TRY(agree(trainer, error));
    TRY(create_model(trainer, error));
    TRY(feed_start(&trainer->feed, error));
    TRY(open_exchange(trainer, error));
    TRY(rescue_hand_over(&trainer->job, trainer->options.output, error));
    TRY(origin_start(trainer, error));
    TRY(signals_watch(trainer->job.context, error));
    TRY(rescue_prepare(trainer, error));
    if (leads)
        announce(trainer);
    TRY(trainer_run(trainer, error));
    return leads ? conclude(trainer, error) : STATUS_OK;
}

static void take_down(struct trainer *trainer)
{
    output_close(&trainer->output);
    if (trainer->exchange)
        trainer->exchange->ops->close(trainer->exchange);
    bert_model_destroy(trainer->model);
    bert_backend_close(trainer->backend);
    bert_batch_free(&trainer->held_out_batch);
    feed_close(&trainer->feed);
}

/* The signal that has cut the run short, or 0. One that is sent to a whole job may kill a daemon
 * before the ranks have agreed to stop. */
static int stopping_signal(const struct trainer *trainer, enum status status,
                           const struct error *error)
{
    if (!status)
        return is_finished(trainer) ? 0 : trainer_stop_signal(trainer);
    return status == STATUS_PEER ? signals_first() : signals_behind(error);
}

enum status train_command(int argc, char **argv, struct error *error)
{
    struct trainer trainer = {.output = OUTPUT_CLOSED};
    options_parse(&trainer.options, argc, argv);
    if (detach_is_needed())
        TRY(detach_from_launcher(error));
    if (trainer.options.comm == COMM_MPI)
        TRY(baseline_launch_mpi_job(error));
    TRY(job_join(&trainer.job, error));
    enum status status = train(&trainer, error);
    signals_release_job();
    status = job_leave(&trainer.job, status, error);
    int number = stopping_signal(&trainer, status, error);
    if (status)
        rescue_save(&trainer);
    take_down(&trainer);
    if (!number)
        return status;
    if (status)
        log_error("%s; add --resume to go on", error->message);
    /* A script must not take a run that was cut short for a finished one, or for a failure. */
    signals_exit(number);
}
