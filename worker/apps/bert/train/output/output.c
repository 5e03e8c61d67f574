#include "worker/apps/bert/train/output/output.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/base/log.h"
#include "worker/apps/bert/hub/export.h"
#include "worker/apps/bert/hub/folder.h"
#include "worker/apps/bert/train/checkpoint/run_id.h"
#include "worker/apps/bert/train/checkpoint/storage.h"

enum status output_claim(struct output *output, const char *folder, struct error *error)
{
    output->folder = folder;
    if (storage_is_checkpoint(folder))
        return FAIL(error, STATUS_ARGUMENT,
                    "%s is a checkpoint; --resume takes the folder above it as --output, and "
                    "--init-from starts a new run from its weights",
                    folder);
    return access(folder, F_OK) == 0 ? folder_lock(folder, &output->lock, error) : STATUS_OK;
}

enum status output_check_free(const char *folder, const struct corpus *corpus, struct error *error)
{
    int64_t step;
    TRY(storage_latest_before(folder, INT64_MAX, &step, error));
    if (step == 0)
        return export_check_free(folder, corpus, error);
    return FAIL(error, STATUS_ARGUMENT,
                "%s has a checkpoint of step %" PRId64 "; give --resume to go on from it, choose "
                "another --output, or give --overwrite to delete the checkpoints",
                folder, step);
}

enum status output_clear(const char *folder, const struct corpus *corpus, struct error *error)
{
    char board[PATH_MAX];
    TRY(path_join(board, folder, "tensorboard", error));
    TRY(export_clear(folder, corpus, error));
    TRY(storage_prune(folder, 0, error));
    TRY(folder_visit(folder, RUN_ID_FILE, path_remove, error));
    TRY(folder_visit(folder, OWN_STATES_PATTERN, path_remove, error));
    TRY(folder_visit(folder, "checkpoint-*.damaged*", path_remove, error));
    return folder_visit(board, "events.out.tfevents.*.gradsum", path_remove, error);
}

static enum status take_folder(struct output *output, struct error *error)
{
    TRY(folder_make(output->folder, error));
    return folder_lock(output->folder, &output->lock, error);
}

enum status output_open(struct output *output, int64_t step, const struct progress_setup *setup,
                        struct error *error)
{
    if (output->lock < 0)
        TRY(take_folder(output, error));
    progress_init(&output->progress, setup);
    return metrics_open(&output->metrics, output->folder, step, error);
}

/* Makes the folder this run's, unless it holds another's work or another is writing to it. */
static enum status adopt(struct output *output, const struct takeover *takeover,
                         struct error *error)
{
    enum status status = take_folder(output, error);
    if (output->lock >= 0 && run_id_read(output->folder) == takeover->run_id) {
        output->lacks_lock = status != STATUS_OK;
        storage_evict(output->folder);
        return STATUS_OK;
    }
    TRY(status);
    if (!takeover->overwrites)
        TRY(output_check_free(output->folder, takeover->corpus, error));
    TRY(output_clear(output->folder, takeover->corpus, error));
    TRY(folder_visit(output->folder, METRICS_FILE, path_remove, error));
    return run_id_write(output->folder, takeover->run_id, error);
}

enum status output_take_over(struct output *output, const struct takeover *takeover,
                             const struct progress_setup *setup, struct error *error)
{
    output->folder = takeover->folder;
    if (adopt(output, takeover, error) != STATUS_OK) {
        output_close(output);
        TRY(path_join(output->moved, takeover->folder, RESCUE_FOLDER, error));
        output->folder = output->moved;
        TRY(adopt(output, takeover, error));
        log_warning("%s is another run's, so this one goes on in %s", takeover->folder,
                    output->folder);
    }
    progress_init(&output->progress, setup);
    return metrics_take_over(&output->metrics, output->folder, takeover->step, error);
}

static enum status follow_folder(struct output *output, struct error *error)
{
    char link[64], path[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", output->lock);
    if (access(link, F_OK) != 0 || path_same(link, output->folder))
        return STATUS_OK;
    if (realpath(link, path) && path_same(link, path)) {
        log_warning("%s has been renamed, so this run goes on in %s", output->folder, path);
        output->folder = memcpy(output->moved, path, sizeof path);
        return STATUS_OK;
    }
    if (!run_folder_is_unused(output->folder))
        return FAIL(error, STATUS_MISMATCH,
                    "%s was deleted under this run, and another run has taken its name",
                    output->folder);
    close(output->lock);
    output->lock = -1;
    return take_folder(output, error);
}

enum status output_follow(struct output *output, struct error *error)
{
    TRY(follow_folder(output, error));
    if (output->metrics.has_successor && metrics_were_taken_over(&output->metrics, output->folder))
        return FAIL(error, STATUS_PEER, "the job goes on in %s without this machine",
                    output->folder);
    return STATUS_OK;
}

enum status output_publish(struct output *output, const struct record *record, struct error *error)
{
    if (output->lacks_lock)
        output->lacks_lock = flock(output->lock, LOCK_EX | LOCK_NB) != 0;
    TRY(metrics_write(&output->metrics, record, error));
    progress_add(&output->progress, record);
    return STATUS_OK;
}

enum status output_flush(struct output *output, struct error *error)
{
    progress_clear(&output->progress);
    return metrics_sync(&output->metrics, error);
}

void output_close(struct output *output)
{
    progress_clear(&output->progress);
    metrics_close(&output->metrics);
    if (output->lock >= 0)
        close(output->lock);
    *output = OUTPUT_CLOSED;
}
