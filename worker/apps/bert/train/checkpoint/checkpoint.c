#include "worker/apps/bert/train/checkpoint/checkpoint.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/log.h"
#include "worker/apps/bert/hub/export.h"
#include "worker/apps/bert/hub/folder.h"
#include "worker/apps/bert/hub/import.h"
#include "worker/apps/bert/train/checkpoint/run_id.h"
#include "worker/apps/bert/train/checkpoint/storage.h"
#include "worker/apps/bert/train/output/metrics.h"

enum status checkpoint_describe(const struct checkpoint_run *run, const struct position *position,
                                struct checkpoint_state *state, struct error *error)
{
    struct bert_report report;
    TRY(bert_model_report(run->model, &report, error));
    *state = (struct checkpoint_state){
        .position = *position,
        .optimizer = report.optimizer,
        .vocabulary_digest = run->corpus->vocabulary_digest,
        .corpus_digest = run->corpus->digest,
    };
    options_describe_recipe(run->options, state->recipe, sizeof state->recipe);
    return STATUS_OK;
}

enum status checkpoint_write_moments(const struct checkpoint_run *run, const char *folder,
                                     struct error *error)
{
    TRY(export_plane(folder, FIRST_MOMENTS_FILE, run->model, BERT_FIRST_MOMENTS, error));
    return export_plane(folder, SECOND_MOMENTS_FILE, run->model, BERT_SECOND_MOMENTS, error);
}

enum status checkpoint_read_planes(const struct checkpoint_run *run, const char *folder,
                                   struct error *error)
{
    TRY(import_plane(folder, WEIGHTS_FILE, run->model, BERT_WEIGHTS, error));
    TRY(import_plane(folder, FIRST_MOMENTS_FILE, run->model, BERT_FIRST_MOMENTS, error));
    return import_plane(folder, SECOND_MOMENTS_FILE, run->model, BERT_SECOND_MOMENTS, error);
}

static enum status write_files(const struct checkpoint_run *run,
                               const struct checkpoint_order *order, const char *folder,
                               struct error *error)
{
    struct checkpoint_state state;
    TRY(checkpoint_describe(run, order->position, &state, error));
    TRY(export_model(folder, run->model, run->config, run->corpus, error));
    TRY(checkpoint_write_moments(run, folder, error));
    TRY(extras_save(run->extras, EXTRA_SHARED, folder, error));
    if (order->record)
        TRY(metrics_keep(folder, order->record, error));
    return state_write(folder, &state, error);
}

/* Rank 0 holds the folder, so for it the id has merely been deleted. */
static enum status check_owner(const struct checkpoint_order *order, struct error *error)
{
    if (!order->run_id || order->run_id == run_id_read(order->folder))
        return STATUS_OK;
    if (order->rank > 0 && !run_folder_is_unused(order->folder))
        return FAIL(error, STATUS_MISMATCH,
                    "step %" PRId64 " was not saved, since another run has taken %s",
                    order->position->step, order->folder);
    TRY(folder_make(order->folder, error));
    return run_id_write(order->folder, order->run_id, error);
}

static enum status save_unless_there(const struct checkpoint_run *run,
                                     const struct checkpoint_order *order, struct error *error)
{
    int64_t step = order->position->step, latest;
    TRY(check_owner(order, error));
    TRY(storage_latest_before(order->folder, INT64_MAX, &latest, error));
    if (latest >= step)
        return STATUS_OK;
    char draft[PATH_MAX] = "", path[PATH_MAX];
    enum status status = storage_begin(draft, order->folder, run->draft, error);
    if (!status)
        status = write_files(run, order, draft, error);
    if (storage_finish(order->folder, draft, step, status, error) != STATUS_OK) {
        error_prefix(
            error, "step %" PRId64 " was not saved, and earlier checkpoints are unchanged: ", step);
        return error->status;
    }
    TRY(storage_path(path, order->folder, step, error));
    fprintf(stderr, "step %" PRId64 "  saved %s\n", step, path);
    return storage_prune(order->folder, order->kept, error);
}

/* A holder of the lock may be frozen. Higher ranks wait longer, so that not all give up at once. */
enum status checkpoint_save(const struct checkpoint_run *run, const struct checkpoint_order *order,
                            struct error *error)
{
    int lock = storage_lock(order->folder, STORAGE_SAVE_SECONDS * (double)max_u64(order->rank, 1));
    enum status status = save_unless_there(run, order, error);
    storage_unlock(order->folder, lock);
    return status;
}

/* Leaves `step` at 0 if there are no checkpoints. To start afresh beside damaged ones would hide
 * the loss. */
static enum status find_whole(const char *output, int64_t *step, char path[PATH_MAX],
                              struct checkpoint_state *state, struct error *error)
{
    TRY(storage_latest_before(output, INT64_MAX, step, error));
    while (*step > 0) {
        TRY(storage_path(path, output, *step, error));
        enum status status = state_read(path, state, error);
        if (!status && state->position.step != *step)
            return FAIL(error, STATUS_ARGUMENT,
                        "%s holds step %" PRId64 ", so must be named for it", path,
                        state->position.step);
        if (status != STATUS_MISMATCH)
            return status;
        struct error damage = *error;
        TRY(storage_latest_before(output, *step, step, error));
        if (*step == 0)
            return FAIL(
                error, STATUS_MISMATCH,
                "%s, and there is no earlier checkpoint; --init-from starts from weights alone",
                damage.message);
        log_warning("%s; trying the checkpoint before it", damage.message);
    }
    return STATUS_OK;
}

static enum status match_model(const struct checkpoint_run *run, const char *path,
                               struct error *error)
{
    struct bert_config config;
    char theirs[BERT_DESCRIPTION_SIZE], ours[BERT_DESCRIPTION_SIZE];
    TRY(import_config(path, run->corpus, &config, error));
    /* A longer length may add positions. */
    if (config.max_position_embeddings < run->config->max_position_embeddings) {
        config.max_position_embeddings = run->config->max_position_embeddings;
        TRY(bert_model_initialize(run->model, (uint64_t)run->options->seed, error));
    }
    if (strcmp(bert_config_describe(&config, theirs), bert_config_describe(run->config, ours)) == 0)
        return STATUS_OK;
    return FAIL(error, STATUS_MISMATCH,
                "%s has %s, but this run has %s; resume with the same model, or start a new run "
                "from its weights with --init-from",
                path, theirs, ours);
}

static enum status check_same_run(const struct checkpoint_run *run, const char *path,
                                  const struct checkpoint_state *state, struct error *error)
{
    const struct corpus *corpus = run->corpus;
    if (state->vocabulary_digest != corpus->vocabulary_digest)
        return FAIL(error, STATUS_MISMATCH,
                    "%s was trained with another vocabulary or case setting than that of %s", path,
                    corpus->folder);
    if (state->corpus_digest != corpus->digest)
        return FAIL(error, STATUS_MISMATCH,
                    "%s was trained on other text than %s holds; resume with the same corpus, or "
                    "start a new run from its weights with --init-from",
                    path, corpus->folder);
    if (state->position.step > run->options->steps)
        return FAIL(error, STATUS_ARGUMENT, "%s is already past --steps %" PRId64, path,
                    run->options->steps);
    return STATUS_OK;
}

/* Both hold lines of "NAME VALUE". */
static void tell_of_changes(const char *before, const char *now)
{
    for (const char *line = now, *end; (end = strchr(line, '\n')); line = end + 1) {
        char name[64];
        snprintf(name, sizeof name, "%.*s ", (int)strcspn(line, " "), line);
        const char *old = strstr(before, name);
        if (old && strncmp(old, line, (size_t)(end - line) + 1) != 0)
            log_warning("resuming with %.*s, but the checkpoint had %.*s", (int)(end - line), line,
                        (int)strcspn(old, "\n"), old);
    }
}

static enum status set_aside_later(const char *output, int64_t whole, struct error *error)
{
    for (int64_t step = INT64_MAX;;) {
        TRY(storage_latest_before(output, step, &step, error));
        if (step <= whole)
            return STATUS_OK;
        TRY(storage_set_aside(output, step, error));
    }
}

enum status checkpoint_resume(const struct checkpoint_run *run, struct position *position,
                              struct bert_optimizer_state *optimizer, struct error *error)
{
    const char *output = run->options->output;
    char path[PATH_MAX];
    int64_t step;
    struct checkpoint_state state = {0};
    TRY(find_whole(output, &step, path, &state, error));
    if (step == 0) {
        fprintf(stderr, "%s has no checkpoint to resume from, so this is a new run\n", output);
        return STATUS_OK;
    }
    TRY(check_same_run(run, path, &state, error));
    TRY(match_model(run, path, error));
    TRY(checkpoint_read_planes(run, path, error));
    TRY(extras_load(run->extras, EXTRA_SHARED, path, error));
    TRY(set_aside_later(output, step, error));

    char recipe[sizeof state.recipe];
    options_describe_recipe(run->options, recipe, sizeof recipe);
    fprintf(stderr, "resuming from %s\n", path);
    tell_of_changes(state.recipe, recipe);
    *position = state.position;
    *optimizer = state.optimizer;
    return STATUS_OK;
}
