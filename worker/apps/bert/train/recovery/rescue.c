#include "worker/apps/bert/train/recovery/rescue.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/log.h"
#include "worker/apps/bert/train/checkpoint/run_id.h"
#include "worker/apps/bert/train/ranks/vocabulary.h"

#define PROBE_PATTERN ".probe-XXXXXX"

static enum status look_for_probe(struct trainer *trainer, char name[sizeof PROBE_PATTERN],
                                  struct error *error)
{
    char path[PATH_MAX];
    TRY(job_broadcast(&trainer->job, name, sizeof PROBE_PATTERN, error));
    TRY(path_join(path, trainer->options.output, name, error));
    trainer->sees_output = access(path, F_OK) == 0;
    return job_barrier(&trainer->job, error);
}

/* A path says nothing about what is mounted there, so rank 0 shows a file with a random name. */
static enum status find_output(struct trainer *trainer, struct error *error)
{
    char name[] = PROBE_PATTERN, path[PATH_MAX];
    if (trainer->job.rank != 0)
        return look_for_probe(trainer, name, error);
    TRY(path_join(path, trainer->options.output, name, error));
    int probe = mkstemp(path);
    if (probe < 0)
        return FAIL_ERRNO(error, "cannot write in %s", trainer->options.output);
    close(probe);
    snprintf(name, sizeof name, "%s", strrchr(path, '/') + 1);
    enum status status = look_for_probe(trainer, name, error);
    unlink(path);
    return status;
}

enum status rescue_prepare(struct trainer *trainer, struct error *error)
{
    if (!job_communicates(&trainer->job))
        return STATUS_OK;
    if (trainer->job.rank == 0)
        TRY(run_id_ensure(trainer->options.output, &trainer->run_id, error));
    TRY(job_broadcast(&trainer->job, &trainer->run_id, sizeof trainer->run_id, error));
    TRY(vocabulary_broadcast(&trainer->job, &trainer->feed.training.inherited, error));
    return find_output(trainer, error);
}

/* A line that is not written here is completed from the checkpoint by --resume. */
static void report_last_step(struct trainer *trainer, const struct record *record)
{
    struct error ignored;
    bool lacks_held_out = options_measure_after(&trainer->options, record->position.step);
    if (trainer->published_step < record->position.step && !lacks_held_out)
        output_publish(&trainer->output, record, &ignored);
    output_flush(&trainer->output, &ignored);
}

static enum status save(struct trainer *trainer, const struct record *record, struct error *error)
{
    const struct train_options *options = &trainer->options;
    struct checkpoint_order order = {.folder = options->output,
                                     .kept = options->keep_checkpoints,
                                     .rank = (int)max_u64(trainer->job.rank, 1),
                                     .run_id = trainer->run_id,
                                     .position = &record->position,
                                     .record = record};
    char apart[PATH_MAX];
    if (output_is_open(&trainer->output)) {
        TRY(output_follow(&trainer->output, error));
        order.folder = trainer->output.folder;
        order.rank = 0;
    } else if (!trainer->sees_output) {
        TRY(path_join(apart, options->output, RESCUE_FOLDER, error));
        TRY(folder_make(apart, error));
        order.folder = apart;
        order.kept = 1;
    }
    if (trainer->model_state == MODEL_TORN)
        TRY(bert_model_roll_back(trainer->model, error));
    trainer_save_own(trainer);
    return trainer_save(trainer, &order, error);
}

/* Whether an elastic job goes on in the folder that this rank would save to. Had the whole job
 * failed, rank 0 could be only one step ahead. */
static bool was_left_behind(const struct trainer *trainer)
{
    const struct output *output = &trainer->output;
    if (!job_is_elastic(&trainer->job))
        return false;
    if (output_is_open(output))
        return metrics_were_taken_over(&output->metrics, output->folder);
    return trainer->sees_output &&
           metrics_last_step(trainer->options.output) > trainer->position.step + 1;
}

void rescue_save(struct trainer *trainer)
{
    const struct record *record = trainer_record(trainer, trainer->position.step);
    if (trainer->position.step == trainer->saved_step || was_left_behind(trainer))
        return;
    if (output_is_open(&trainer->output))
        report_last_step(trainer, record);
    if (trainer->model_state == MODEL_UNUSABLE || !trainer->has_learnt ||
        !isfinite(scores_loss(&record->sums.scores)))
        return;
    struct error error;
    if (save(trainer, record, &error) != STATUS_OK)
        log_warning("%s", error.message);
}
