/* Where a run starts from. Rank 0 alone reads config.json, --init-from and the checkpoints, so the
 * other machines need none of them. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/settings/launchers.h"
#include "worker/apps/bert/data/tokenizer/tokenizer.h"
#include "worker/apps/bert/hub/folder.h"
#include "worker/apps/bert/hub/import.h"
#include "worker/apps/bert/train/checkpoint/own_state.h"
#include "worker/apps/bert/train/checkpoint/storage.h"
#include "worker/apps/bert/train/ranks/vocabulary.h"
#include "worker/apps/bert/train/trainer.h"

struct origin {
    enum {
        FROM_SEED,
        FROM_WEIGHTS,
        FROM_CHECKPOINT,
    } kind;
    struct position position;
    struct bert_optimizer_state optimizer;
};

static enum status check_same_layers(const struct train_options *options,
                                     const struct bert_config *found,
                                     const struct bert_config *asked, struct error *error)
{
    if (found->num_hidden_layers == asked->num_hidden_layers &&
        found->hidden_size == asked->hidden_size &&
        found->num_attention_heads == asked->num_attention_heads &&
        found->intermediate_size == asked->intermediate_size)
        return STATUS_OK;
    char theirs[BERT_DESCRIPTION_SIZE], ours[BERT_DESCRIPTION_SIZE];
    return FAIL(error, STATUS_MISMATCH,
                "%s has %s, but %s asks for %s; --init-from needs no other choice of model",
                options->init_from, bert_config_describe(found, theirs),
                options->model_config ? "--model-config" : "--model",
                bert_config_describe(asked, ours));
}

/* People also give the output of a run that has not finished. */
static enum status find_model(char folder[PATH_MAX], const char *given, bool with_weights,
                              struct error *error)
{
    if (model_locate(folder, given, with_weights, error) != STATUS_OK) {
        error_prefix(error, "--init-from takes a model's folder on this machine, or a model's name "
                            "on the Hugging Face hub: ");
        return error->status;
    }
    int64_t step;
    TRY(storage_latest_before(folder, INT64_MAX, &step, error));
    if (step == 0 || folder_has(folder, CONFIG_FILE))
        return STATUS_OK;
    char path[PATH_MAX];
    TRY(storage_path(path, folder, step, error));
    return FAIL(error, STATUS_ARGUMENT, "the run in %s has not finished; give --init-from %s",
                folder, path);
}

static enum status choose_architecture(const struct train_options *options,
                                       const struct corpus *corpus, struct bert_config *config,
                                       struct error *error)
{
    bool asked = options->model_config || options->model != OPTION_UNSET;
    if (options->model_config)
        TRY(import_config(options->model_config, corpus, config, error));
    else if (asked)
        *config = bert_config_of_size(options->model, (int)corpus->vocabulary.size);
    if (!options->init_from)
        return STATUS_OK;
    char folder[PATH_MAX];
    TRY(find_model(folder, options->init_from, false, error));
    struct bert_config other = *config;
    TRY(import_config(folder, corpus, config, error));
    return asked ? check_same_layers(options, config, &other, error) : STATUS_OK;
}

enum status origin_configure(struct trainer *trainer, struct error *error)
{
    struct bert_config config = trainer->config;
    bool is_known = config.hidden_size > 0;
    if (trainer->job.rank == 0 && !is_known)
        TRY(choose_architecture(&trainer->options, &trainer->feed.training, &config, error));
    TRY(job_broadcast(&trainer->job, &config, sizeof config, error));
    if (is_known)
        return STATUS_OK;
    trainer->config = config;
    options_fit(&trainer->options, &trainer->config);
    return STATUS_OK;
}

static enum status try_resuming(struct trainer *trainer, struct origin *origin, struct error *error)
{
    const struct checkpoint_run run = trainer_checkpoint_run(trainer);
    TRY(checkpoint_resume(&run, &origin->position, &origin->optimizer, error));
    if (origin->position.step == 0)
        return STATUS_OK;
    origin->kind = FROM_CHECKPOINT;
    char path[PATH_MAX];
    TRY(storage_path(path, trainer->options.output, origin->position.step, error));
    import_inherited_tokenizer(path, &trainer->feed.training);
    return STATUS_OK;
}

/* --overwrite was meant for what the first attempt found, not for what it has saved since. */
static enum status check_overwrite_meant(const char *output, struct error *error)
{
    const char *sign = launchers_sign_of_restart(environ);
    int64_t step;
    TRY(storage_latest_before(output, INT64_MAX, &step, error));
    if (!sign || step == 0)
        return STATUS_OK;
    return FAIL(error, STATUS_ARGUMENT,
                "%s says that the job may have been restarted, and --overwrite would delete the "
                "checkpoint of step %" PRId64
                " in %s; give --resume to go on from it, or choose another --output",
                sign, step, output);
}

static enum status refuse_to_delete(const char *output, const char *source, struct error *error)
{
    return FAIL(error, STATUS_ARGUMENT,
                "a new run in %s would delete %s, which it starts from; choose another --output, "
                "or go on with --resume",
                output, source);
}

static enum status start_from_weights(struct trainer *trainer, struct error *error)
{
    const struct train_options *options = &trainer->options;
    char folder[PATH_MAX];
    TRY(find_model(folder, options->init_from, true, error));
    if (path_same(folder, options->output) || storage_holds(options->output, folder))
        return refuse_to_delete(options->output, options->init_from, error);
    TRY(import_tokenizer(folder, &trainer->feed.training, error));
    TRY(bert_model_initialize(trainer->model, (uint64_t)options->seed, error));
    return import_weights(folder, trainer->model, error);
}

/* --resume will need the file again. */
static enum status check_config_safe(const struct train_options *options, struct error *error)
{
    char path[PATH_MAX];
    const char *given = options->model_config;
    TRY(path_join(path, options->output, CONFIG_FILE, error));
    if (given && (path_same(given, path) || path_same(given, options->output)))
        return refuse_to_delete(options->output, path, error);
    return STATUS_OK;
}

/* Nothing is removed until all that could refuse the run has been read. */
static enum status start_afresh(struct trainer *trainer, struct origin *origin, struct error *error)
{
    const struct train_options *options = &trainer->options;
    const struct corpus *corpus = &trainer->feed.training;
    TRY(options->overwrite ? check_overwrite_meant(options->output, error)
                           : output_check_free(options->output, corpus, error));
    TRY(check_config_safe(options, error));
    if (options->init_from) {
        origin->kind = FROM_WEIGHTS;
        TRY(start_from_weights(trainer, error));
    }
    /* A folder that was not there to be claimed may since have become another run's. */
    return trainer->output.lock < 0 ? STATUS_OK : output_clear(options->output, corpus, error);
}

static enum status lead(struct trainer *trainer, struct origin *origin, struct error *error)
{
    output_close(&trainer->output); /* the job may have regrouped before it began */
    TRY(output_claim(&trainer->output, trainer->options.output, error));
    if (trainer->options.resume)
        TRY(try_resuming(trainer, origin, error));
    if (origin->kind != FROM_CHECKPOINT)
        TRY(start_afresh(trainer, origin, error));
    const struct progress_setup setup = trainer_progress_setup(trainer);
    return output_open(&trainer->output, origin->position.step, &setup, error);
}

/* The ranks of a job that has just failed may still be saving. */
static enum status lead_in_turn(struct trainer *trainer, struct origin *origin, struct error *error)
{
    int lock = storage_lock(trainer->options.output, STORAGE_SAVE_SECONDS);
    enum status status = lead(trainer, origin, error);
    storage_unlock(trainer->options.output, lock);
    return status;
}

static enum status share_parameter(struct trainer *trainer, const struct bert_parameter *parameter,
                                   enum bert_plane plane, float *values, struct error *error)
{
    bool leads = trainer->job.rank == 0;
    if (leads)
        TRY(bert_model_read(trainer->model, parameter->name, plane, values, parameter->count,
                            error));
    TRY(job_broadcast(&trainer->job, values, parameter->count * sizeof *values, error));
    if (leads || trainer->has_state)
        return STATUS_OK;
    return bert_model_write(trainer->model, parameter->name, plane, values, parameter->count,
                            error);
}

static enum status share_plane(struct trainer *trainer, enum bert_plane plane, struct error *error)
{
    enum status status = STATUS_OK;
    for (int i = 0; !status && i < bert_model_parameter_count(trainer->model); i++) {
        const struct bert_parameter *parameter = bert_model_parameter(trainer->model, i);
        float *values = calloc(parameter->count, sizeof *values);
        status = values ? share_parameter(trainer, parameter, plane, values, error)
                        : FAIL_MEMORY(error, parameter->name);
        free(values);
    }
    return status;
}

/* A rank that has the state already has the same values, which must outlast a failed broadcast. */
static enum status share_extra(struct trainer *trainer, struct extra *extra, struct error *error)
{
    size_t size = extra->count * sizeof *extra->values;
    bool is_known = trainer->has_state || extra->is_restored;
    TRY(job_broadcast(&trainer->job, &is_known, sizeof is_known, error));
    if (!is_known)
        return STATUS_OK;
    float *values = malloc(size);
    if (!values)
        return FAIL_MEMORY(error, extra->name);
    enum status status =
        job_broadcast(&trainer->job, memcpy(values, extra->values, size), size, error);
    if (!status && !trainer->has_state) {
        memcpy(extra->values, values, size);
        extra->is_restored = true;
    }
    free(values);
    return status;
}

static enum status share_optimizer(struct trainer *trainer,
                                   const struct bert_optimizer_state *state, struct error *error)
{
    TRY(share_plane(trainer, BERT_FIRST_MOMENTS, error));
    TRY(share_plane(trainer, BERT_SECOND_MOMENTS, error));
    for (int i = 0; i < trainer->extras.count; i++) {
        if (trainer->extras.arrays[i].scope == EXTRA_SHARED)
            TRY(share_extra(trainer, &trainer->extras.arrays[i], error));
    }
    return trainer->has_state ? STATUS_OK : bert_model_restore(trainer->model, state, error);
}

enum status origin_start(struct trainer *trainer, struct error *error)
{
    struct origin origin = {0};
    if (trainer->job.rank == 0)
        TRY(lead_in_turn(trainer, &origin, error));
    TRY(job_broadcast(&trainer->job, &origin, sizeof origin, error));
    trainer->position = origin.position;
    trainer->saved_step = origin.position.step;
    if (origin.kind == FROM_SEED)
        return bert_model_initialize(trainer->model, (uint64_t)trainer->options.seed, error);
    TRY(share_plane(trainer, BERT_WEIGHTS, error));
    return origin.kind == FROM_WEIGHTS ? STATUS_OK
                                       : share_optimizer(trainer, &origin.optimizer, error);
}

enum status origin_resume_own(struct trainer *trainer, struct error *error)
{
    const struct checkpoint_run run = trainer_checkpoint_run(trainer);
    const struct checkpoint_order order = trainer_own_order(trainer);
    return trainer->position.step > 0 ? own_state_resume(&run, &order, error) : STATUS_OK;
}

/* What a newcomer needs besides the tensors and the census. */
struct live_state {
    struct position position;
    struct bert_optimizer_state optimizer;
    struct record record;
    int64_t published_step, saved_step;
    uint64_t run_id;
    int skips;
    bool has_learnt;
};

enum status origin_share(struct trainer *trainer, struct error *error)
{
    struct bert_report report;
    TRY(bert_model_report(trainer->model, &report, error));
    struct live_state state = {
        .position = trainer->position,
        .optimizer = report.optimizer,
        .record = *trainer_record(trainer, trainer->position.step),
        .published_step = trainer->published_step,
        .saved_step = trainer->saved_step,
        .run_id = trainer->run_id,
        .skips = trainer->skips,
        .has_learnt = trainer->has_learnt,
    };
    TRY(job_broadcast(&trainer->job, &state, sizeof state, error));
    TRY(vocabulary_broadcast(&trainer->job, &trainer->feed.training.inherited, error));
    TRY(share_plane(trainer, BERT_WEIGHTS, error));
    TRY(share_optimizer(trainer, &state.optimizer, error));
    if (trainer->has_state)
        return STATUS_OK;
    trainer->position = state.position;
    *trainer_record(trainer, state.position.step) = state.record;
    trainer->published_step = state.published_step;
    trainer->saved_step = state.saved_step;
    trainer->run_id = state.run_id;
    trainer->skips = state.skips;
    trainer->has_learnt = state.has_learnt;
    return STATUS_OK;
}
