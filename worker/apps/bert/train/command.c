/* `gradsum-bert train`: sets a rank up, runs it, saves the model and leaves the job. The rank joins
 * before anything else can fail, so that the others learn why it did. */
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "worker/apps/bert/commands.h"
#include "worker/apps/bert/hub/export.h"
#include "worker/apps/bert/model/backend.h"
#include "worker/apps/bert/train/checkpoint/run_id.h"
#include "worker/apps/bert/train/ranks/resources.h"
#include "worker/apps/bert/train/recovery/detach.h"
#include "worker/apps/bert/train/recovery/regroup.h"
#include "worker/apps/bert/train/recovery/rescue.h"
#include "worker/apps/bert/train/recovery/signals.h"
#include "worker/apps/bert/train/trainer.h"

/* The library sends its own memory without a copy, and frees it when the rank leaves the job. */
static enum status allocate_gradients(void *job, uint64_t bytes, void **memory, struct error *error)
{
    return job_check(gradsum_alloc(((struct job *)job)->context, bytes, memory), error);
}

static enum status open_backend(struct trainer *trainer, struct error *error)
{
    struct rank_resources resources;
    TRY(rank_resources_find(&trainer->job, &resources, error));
    if (trainer->backend)
        return STATUS_OK;
    struct bert_backend_options options = {
        .device = trainer->options.device,
        .precision = trainer->options.precision,
        .local_rank = trainer->job.local_rank,
        .local_size = trainer->job.local_size,
        .cores = resources.cores,
        .memory_bytes = resources.memory_bytes,
        .uses_graphs = trainer->options.cuda_graphs,
        .fuses_gelu = trainer->options.fused_gelu,
        .keeps_backup = trainer->options.overlap && job_communicates(&trainer->job),
    };
    if (job_communicates(&trainer->job))
        options.gradient_allocator = (struct bert_allocator){allocate_gradients, &trainer->job};
    return bert_backend_open(&options, &trainer->backend, error);
}

static enum status agree(struct trainer *trainer, bool is_running, struct error *error)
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
    return job_agree(&trainer->job, terms, is_running, error);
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

static enum status check_asynchronous(const struct train_options *options, struct error *error)
{
    const char *rival = options->sync_every ? "--sync-every" : NULL;
    if (options->comm != COMM_GRADSUM)
        rival = "another --comm than gradsum";
    if (wire_has_feedback((enum wire_format)options->wire))
        rival = "a --wire that has error feedback";
    return rival ? FAIL(error, STATUS_ARGUMENT,
                        "asynchronous training cannot have %s; drop that, or unset "
                        "BYTEPS_ENABLE_ASYNC",
                        rival)
                 : STATUS_OK;
}

static enum status open_exchange(struct trainer *trainer, struct error *error)
{
    const struct train_options *options = &trainer->options;
    trainer->feed.steps_alone = options->sync_every || trainer->job.max_staleness;
    if (trainer->job.max_staleness)
        return check_asynchronous(options, error);
    const struct local_steps_setup local = {&trainer->job, trainer->model, &trainer->extras,
                                            options};
    if (options->sync_every && job_communicates(&trainer->job))
        return local_steps_open(&local, &trainer->local_steps, error);
    if (trainer->job.size == 1)
        return STATUS_OK;
    const struct exchange_setup setup = {&trainer->job,
                                         trainer->backend,
                                         trainer->model,
                                         options->wire,
                                         options->order == ORDER_FIFO,
                                         options->comm,
                                         &trainer->extras};
    return exchange_for(&setup)->open(&setup, &trainer->exchange, error);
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

static enum status begin(struct trainer *trainer, struct error *error)
{
    TRY(rescue_hand_over(&trainer->job, &trainer->options, error));
    TRY(origin_start(trainer, error));
    TRY(signals_watch(&trainer->job, error));
    TRY(rescue_prepare(trainer, error));
    TRY(origin_resume_own(trainer, error));
    if (trainer->job.rank == 0)
        announce(trainer);
    return trainer_begin(trainer, error);
}

static enum status admit_newcomers(struct trainer *trainer, struct error *error)
{
    TRY(origin_share(trainer, error));
    TRY(signals_watch(&trainer->job, error));
    if (trainer->is_newcomer)
        fprintf(stderr, "step %" PRId64 "  joined as rank %d of %d, with rank 0's state\n",
                trainer->position.step, trainer->job.rank, trainer->job.size);
    return STATUS_OK;
}

/* All ranks go through it whenever some rank has no state, and keep what they have already. */
static enum status set_up(struct trainer *trainer, bool is_running, struct error *error)
{
    struct job *job = &trainer->job;
    if (trainer->feed.phase_count == 0)
        TRY(feed_open(&trainer->feed, &trainer->options, job->rank, job->size, error));
    TRY(open_backend(trainer, error));
    TRY(origin_configure(trainer, error));
    TRY(agree(trainer, is_running, error));
    if (!trainer->model) {
        TRY(create_model(trainer, error));
        TRY(feed_start(&trainer->feed, error));
    }
    TRY(open_exchange(trainer, error));
    TRY(is_running ? admit_newcomers(trainer, error) : begin(trainer, error));
    trainer->has_state = true;
    trainer->is_newcomer = false;
    return STATUS_OK;
}

/* Until the end, or until the job regroups. */
static enum status train_with_these_ranks(struct trainer *trainer, struct error *error)
{
    struct job *job = &trainer->job;
    struct census census;
    TRY(regroup_take_census(trainer, &census, error));
    TRY(census.has_newcomers ? set_up(trainer, census.is_running, error)
                             : open_exchange(trainer, error));
    if (census.is_running)
        trainer->sees_output = run_id_read(trainer->options.output) == trainer->run_id;
    trainer->output.metrics.has_successor = job_is_elastic(job);
    TRY(trainer_run(trainer, error));
    if (trainer->leaves) {
        printf("left the job after step %" PRId64 "\n", trainer->position.step);
        return STATUS_OK;
    }
    if (job->rank == 0)
        TRY(conclude(trainer, error));
    /* If rank 0 is lost before it has saved, another must. */
    return job_is_elastic(job) ? job_barrier(job, error) : STATUS_OK;
}

static enum status train(struct trainer *trainer, struct error *error)
{
    /* Ranks change in an elastic job, and one that was left behind may still use its own. */
    trainer->draft = (uint32_t)trainer->job.rank;
    if (job_is_elastic(&trainer->job) && getentropy(&trainer->draft, sizeof trainer->draft) != 0)
        return FAIL_ERRNO(error, "cannot get random bytes");
    trainer->is_first_leader = trainer->job.rank == 0;
    enum status status;
    while ((status = train_with_these_ranks(trainer, error)) == STATUS_REGROUPED)
        TRY(regroup_recover(trainer, error));
    return status;
}

/* Other failures would happen again on the machines that are left. */
static enum job_exit way_out(const struct trainer *trainer, enum status status)
{
    bool is_own =
        trainer->leaves || trainer->is_newcomer || status == STATUS_DEVICE || status == STATUS_PEER;
    return is_own && job_is_elastic(&trainer->job) ? JOB_EXIT_ALONE : JOB_EXIT_TOGETHER;
}

static void take_down(struct trainer *trainer)
{
    output_close(&trainer->output);
    trainer_close_exchange(trainer);
    extras_free(&trainer->extras);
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
        return is_finished(trainer) ? 0 : trainer->stop_signal;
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
    status = job_leave(&trainer.job, way_out(&trainer, status), status, error);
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
