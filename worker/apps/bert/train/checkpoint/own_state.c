#include "worker/apps/bert/train/checkpoint/own_state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

#include "common/base/log.h"
#include "worker/apps/bert/hub/export.h"
#include "worker/apps/bert/hub/folder.h"
#include "worker/apps/bert/train/checkpoint/state.h"
#include "worker/apps/bert/train/checkpoint/storage.h"

/* The checkpoint before the latest may be the last that rank 0 could write. */
enum {
    LEAST_KEPT = 2
};

static bool has_own_state(const struct checkpoint_run *run)
{
    return run->extras->anchor || extras_have(run->extras, EXTRA_OWN);
}

static enum status find_folder(char folder[PATH_MAX], const struct checkpoint_order *order,
                               struct error *error)
{
    char name[64];
    snprintf(name, sizeof name, "rank-%d-of-run-%016" PRIx64, order->rank, order->run_id);
    return path_join(folder, order->folder, name, error);
}

/* A run may pass a step twice, with other options. The job's weights tell which time a rank's state
 * is from, whatever options it resumes with. */
static enum status digest_shared(const struct checkpoint_run *run, uint64_t *digest,
                                 struct error *error)
{
    uint64_t count = bert_model_value_count(run->model);
    if (run->extras->anchor) {
        *digest = XXH3_64bits(run->extras->anchor->values, count * sizeof(float));
        return STATUS_OK;
    }
    float *weights = calloc(count, sizeof *weights);
    if (!weights)
        return FAIL_MEMORY(error, "a copy of the weights");
    enum status status = bert_model_read_values(run->model, BERT_WEIGHTS, 0, weights, count, error);
    *digest = XXH3_64bits(weights, count * sizeof *weights);
    free(weights);
    return status;
}

static enum status write_files(const struct checkpoint_run *run, const struct position *position,
                               const char *draft, struct error *error)
{
    struct checkpoint_state state;
    TRY(checkpoint_describe(run, position, &state, error));
    TRY(digest_shared(run, &state.shared_digest, error));
    if (run->extras->anchor) {
        TRY(export_plane(draft, WEIGHTS_FILE, run->model, BERT_WEIGHTS, error));
        TRY(checkpoint_write_moments(run, draft, error));
    }
    TRY(extras_save(run->extras, EXTRA_OWN, draft, error));
    return state_write(draft, &state, error);
}

/* They are left from before the run went back to an earlier checkpoint. */
static enum status remove_from(const char *folder, int64_t step, struct error *error)
{
    for (int64_t latest = INT64_MAX;;) {
        char path[PATH_MAX];
        TRY(storage_latest_before(folder, latest, &latest, error));
        if (latest < step)
            return STATUS_OK;
        TRY(storage_path(path, folder, latest, error));
        TRY(path_remove(path, error));
    }
}

static enum status save_in(const char *folder, const struct checkpoint_run *run,
                           const struct checkpoint_order *order, struct error *error)
{
    char draft[PATH_MAX] = "";
    TRY(remove_from(folder, order->position->step, error));
    enum status status = storage_begin(draft, folder, run->draft, error);
    if (!status)
        status = write_files(run, order->position, draft, error);
    TRY(storage_finish(folder, draft, order->position->step, status, error));
    return storage_prune(folder, (int64_t)max_u64(order->kept, LEAST_KEPT), error);
}

static enum status save(const struct checkpoint_run *run, const struct checkpoint_order *order,
                        struct error *error)
{
    char folder[PATH_MAX];
    TRY(find_folder(folder, order, error));
    TRY(folder_make(folder, error));
    int lock = storage_lock(folder, STORAGE_SAVE_SECONDS);
    enum status status = save_in(folder, run, order, error);
    storage_unlock(folder, lock);
    return status;
}

void own_state_save(const struct checkpoint_run *run, const struct checkpoint_order *order)
{
    struct error error;
    if (has_own_state(run) && save(run, order, &error) != STATUS_OK)
        log_warning("rank %d's own state at step %" PRId64 " was not saved: %s", order->rank,
                    order->position->step, error.message);
}

static enum status check(const struct checkpoint_run *run, const char *path,
                         struct checkpoint_state *state, struct error *error)
{
    uint64_t digest;
    TRY(state_read(path, state, error));
    TRY(digest_shared(run, &digest, error));
    return digest == state->shared_digest
               ? STATUS_OK
               : FAIL(error, STATUS_MISMATCH, "%s does not belong to this checkpoint", path);
}

enum status own_state_resume(const struct checkpoint_run *run, const struct checkpoint_order *order,
                             struct error *error)
{
    if (!has_own_state(run))
        return STATUS_OK;
    char folder[PATH_MAX], path[PATH_MAX];
    TRY(find_folder(folder, order, error));
    TRY(storage_path(path, folder, order->position->step, error));
    struct checkpoint_state state;
    struct error lack;
    if (check(run, path, &state, &lack) != STATUS_OK) {
        log_warning("rank %d resumes without its own state, as a new rank would: %s", order->rank,
                    lack.message);
        return STATUS_OK;
    }
    if (run->extras->anchor) {
        TRY(checkpoint_read_planes(run, path, error));
        TRY(bert_model_restore(run->model, &state.optimizer, error));
    }
    return extras_load(run->extras, EXTRA_OWN, path, error);
}
