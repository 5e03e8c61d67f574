/* `gradsum-bert train`: sets a rank up, runs it, saves the model and leaves the job. The rank joins
 * before anything else can fail, so that the others learn why it did. */
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "worker/bert/commands.h"
#include "worker/bert/hub/export.h"
#include "worker/bert/train/trainer.h"

/* Held-out samples do not follow --seed, so that runs can be compared. */
enum {
    HELD_OUT_SEED = 0
};

static enum status open_source(struct source *source, const char *folder, int64_t sequence_length,
                               int64_t seed, struct error *error)
{
    TRY(corpus_open(&source->corpus, folder, error));
    const struct sampler_settings settings = {.sequence_length = (int)sequence_length,
                                              .seed = (uint64_t)seed};
    return sampler_init(&source->sampler, &source->corpus, settings, error);
}

static void close_source(struct source *source)
{
    bert_batch_free(&source->batch);
    sampler_free(&source->sampler);
    corpus_close(&source->corpus);
}

static enum status open_data(struct trainer *trainer, struct error *error)
{
    const struct train_options *o = &trainer->options;
    const struct corpus *corpus = &trainer->training.corpus;
    TRY(open_source(&trainer->training, o->data, o->sequence_length, o->seed, error));
    if (!o->held_out)
        return STATUS_OK;
    TRY(open_source(&trainer->held_out, o->held_out, o->sequence_length, HELD_OUT_SEED, error));
    if (trainer->held_out.corpus.vocabulary_digest == corpus->vocabulary_digest)
        return STATUS_OK;
    return FAIL(error, STATUS_MISMATCH,
                "%s and %s were prepared with different vocabularies or case settings; prepare "
                "the held-out text with --vocab %s/" CORPUS_VOCABULARY "%s",
                o->data, o->held_out, o->data, corpus->cased ? " --cased" : "");
}

/* The library sends its own memory without a copy, and frees it when the rank leaves the job. */
static enum status lend_gradients(void *context, uint64_t bytes, void **memory, struct error *error)
{
    return job_check(gradsum_alloc(context, bytes, memory), error);
}

static enum status open_backend(struct trainer *trainer, struct error *error)
{
    struct bert_backend_options options = {
        .device = trainer->options.device,
        .precision = trainer->options.precision,
        .local_rank = trainer->job.local_rank,
        .local_size = trainer->job.local_size,
    };
    if (trainer->job.size > 1)
        options.gradient_lender = (struct bert_lender){lend_gradients, trainer->job.context};
    TRY(job_count_neighbours(&trainer->job, &options.neighbours, error));
    return bert_backend_open(&options, &trainer->backend, error);
}

static enum status agree(struct trainer *trainer, struct error *error)
{
    const struct corpus *corpus = &trainer->training.corpus, *held_out = &trainer->held_out.corpus;
    char terms[JOB_TERMS_SIZE] = "";
    snprintf(terms, sizeof terms,
             "gradsum-bert " GRADSUM_VERSION_STRING "\n"
             "a vocabulary of %" PRIu32 " %s tokens (digest %016" PRIx64 ")\n"
             "--data of %" PRIu64 " tokens (digest %016" PRIx64 ")\n"
             "--held-out of %" PRIu64 " tokens (digest %016" PRIx64 ")\n"
             "--device %s\n--precision %s\n",
             corpus->vocabulary.size, corpus->cased ? "cased" : "uncased",
             corpus->vocabulary_digest, corpus->token_count, corpus->digest, held_out->token_count,
             held_out->digest, bert_device_names[trainer->backend->device],
             bert_precision_names[trainer->backend->precision]);
    options_describe(&trainer->options, terms + strlen(terms), sizeof terms - strlen(terms));
    return job_agree(&trainer->job, terms, error);
}

static uint64_t largest_share(const struct trainer *trainer)
{
    return divide_up((uint64_t)trainer->options.global_batch, (uint64_t)trainer->job.size);
}

/* The model and its batches are sized for the fewest equal micro-batches of at most `most`. */
static enum status create_model_within(struct trainer *trainer, int most, struct error *error)
{
    uint64_t share = largest_share(trainer);
    trainer->micro_batch = (int)divide_up(share, divide_up(share, (uint64_t)most));
    struct bert_limits limits = sampler_limits(&trainer->training.sampler, trainer->micro_batch);
    TRY(bert_model_create(trainer->backend, &trainer->config, &limits, &trainer->model, error));
    TRY(bert_batch_init(&trainer->training.batch, &limits, error));
    return bert_batch_init(&trainer->held_out.batch, &limits, error);
}

static enum status create_model(struct trainer *trainer, struct error *error)
{
    const struct train_options *options = &trainer->options;
    trainer->config = options_config(options, trainer->training.corpus.vocabulary.size);
    if (options->micro_batch)
        return create_model_within(trainer, (int)options->micro_batch, error);
    int most = options_usual_micro_batch(options, trainer->backend->device);
    for (;; most = trainer->micro_batch / 2) {
        enum status status = create_model_within(trainer, most, error);
        if (status != STATUS_MEMORY || trainer->model || trainer->micro_batch == 1)
            return status;
    }
}

static enum status open_exchange(struct trainer *trainer, struct error *error)
{
    if (trainer->job.size == 1)
        return STATUS_OK;
    const struct exchange_setup setup = {&trainer->job, trainer->backend, trainer->model,
                                         EXCHANGE_EXACT, false};
    return exchange_ways[trainer->options.comm]->open(&setup, &trainer->exchange, error);
}

static void announce(const struct trainer *trainer)
{
    const struct train_options *options = &trainer->options;
    double parameters = 0, samples = (double)trainer->training.sampler.passages.count;
    for (int i = 0; i < bert_model_parameter_count(trainer->model); i++)
        parameters += (double)bert_model_parameter(trainer->model, i)->count;
    fprintf(stderr, "model: BERT-%s, %.1f million parameters, on %s\n",
            bert_size_names[options->model], parameters / 1e6, trainer->backend->description);
    fprintf(stderr,
            "batch: %" PRId64 " sequences a step; %d process%s, each taking up to %" PRIu64
            " in micro-batches of %d\n",
            options->global_batch, trainer->job.size, trainer->job.size == 1 ? "" : "es",
            largest_share(trainer), trainer->micro_batch);
    fprintf(stderr,
            "data:  %" PRIu64 " tokens in %.0f sequences; an epoch is %.1f steps, so this run is "
            "%.2f epochs\n",
            trainer->training.corpus.token_count, samples, samples / (double)options->global_batch,
            (double)options->steps * (double)options->global_batch / samples);
}

static enum status open_output(struct trainer *trainer, struct error *error)
{
    const struct train_options *options = &trainer->options;
    TRY(folder_make(options->output, error));
    TRY(folder_lock(options->output, &trainer->output_lock, error));
    if (!options->overwrite)
        TRY(export_check_free(options->output, &trainer->training.corpus, error));
    TRY(metrics_open(&trainer->metrics, options->output, error));
    progress_init(&trainer->progress, options->steps, trainer->job.size);
    announce(trainer);
    return STATUS_OK;
}

static enum status save(const struct trainer *trainer, struct error *error)
{
    const char *folder = trainer->options.output;
    TRY(export_model(folder, trainer->model, &trainer->config, &trainer->training.corpus, error));
    printf("saved the model in %s after %" PRId64 " steps\n", folder, trainer->options.steps);
    return STATUS_OK;
}

static enum status train(struct trainer *trainer, struct error *error)
{
    bool leads = trainer->job.rank == 0;
    TRY(open_data(trainer, error));
    TRY(open_backend(trainer, error));
    TRY(agree(trainer, error));
    TRY(create_model(trainer, error));
    TRY(open_exchange(trainer, error));
    if (leads)
        TRY(open_output(trainer, error));
    TRY(bert_model_initialize(trainer->model, (uint64_t)trainer->options.seed, error));
    TRY(trainer_run(trainer, error));
    return leads ? save(trainer, error) : STATUS_OK;
}

static void take_down(struct trainer *trainer)
{
    progress_clear(&trainer->progress);
    metrics_close(&trainer->metrics);
    if (trainer->output_lock >= 0)
        close(trainer->output_lock);
    if (trainer->exchange)
        trainer->exchange->ops->close(trainer->exchange);
    bert_model_destroy(trainer->model);
    bert_backend_close(trainer->backend);
    close_source(&trainer->held_out);
    close_source(&trainer->training);
}

enum status train_command(int argc, char **argv, struct error *error)
{
    struct trainer trainer = {.output_lock = -1};
    options_parse(&trainer.options, argc, argv);
    TRY(job_join(&trainer.job, error));
    enum status status = job_leave(&trainer.job, train(&trainer, error), error);
    take_down(&trainer);
    return status;
}
