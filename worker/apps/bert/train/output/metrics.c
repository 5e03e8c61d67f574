#include "worker/apps/bert/train/output/metrics.h"

#include <errno.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "worker/apps/bert/data/json_file.h"

#define KEPT_LINE_FILE "metrics.json"

enum {
    METRICS_VERSION = 1,
    TAIL_BYTES = 64 * KIB, /* many lines */
};

static int64_t step_of(const json_t *line)
{
    return json_integer_value(json_object_get(line, "step"));
}

/* Where the lines up to that of `step` end, reading on from the stream's place. A killed run may
 * have left half a line. */
static off_t measure_through(struct metrics *metrics, int64_t step)
{
    off_t kept = ftello(metrics->stream);
    char *text = NULL;
    size_t room = 0;
    for (ssize_t length; (length = getline(&text, &room, metrics->stream)) > 0; kept += length) {
        json_t *line = text[length - 1] == '\n' ? json_loads(text, 0, NULL) : NULL;
        bool stays = line && step_of(line) <= step;
        if (stays)
            metrics->resumed_step = step_of(line);
        json_decref(line);
        if (!stays)
            break;
    }
    free(text);
    return kept;
}

/* For a `step` near the end, without parsing a long run's whole file. */
static off_t measure_tail_through(struct metrics *metrics, int64_t step)
{
    if (fseeko(metrics->stream, -TAIL_BYTES, SEEK_END) == 0) {
        for (int letter = 0; letter != '\n' && letter != EOF;)
            letter = fgetc(metrics->stream);
        off_t kept = measure_through(metrics, step);
        if (metrics->resumed_step > 0)
            return kept;
    }
    return fseeko(metrics->stream, 0, SEEK_SET) == 0 ? measure_through(metrics, step) : 0;
}

static enum status open_events(struct metrics *metrics, const char *folder, int64_t step,
                               struct error *error)
{
    char board[PATH_MAX];
    TRY(path_join(board, folder, "tensorboard", error));
    return events_open(&metrics->events, board, step + 1, error);
}

enum status metrics_open(struct metrics *metrics, const char *folder, int64_t step,
                         struct error *error)
{
    TRY(path_join(metrics->path, folder, METRICS_FILE, error));
    FILE *stream = metrics->stream = fopen(metrics->path, step > 0 ? "a+e" : "we");
    if (!stream || (step > 0 && (ftruncate(fileno(stream), measure_through(metrics, step)) != 0 ||
                                 fseeko(stream, 0, SEEK_END) != 0)))
        return FAIL_ERRNO(error, "cannot write %s", metrics->path);
    return open_events(metrics, folder, step, error);
}

static enum status copy_through(struct metrics *metrics, int64_t step, struct new_file *copy,
                                struct error *error)
{
    metrics->stream = fopen(metrics->path, "re");
    if (!metrics->stream)
        return errno == ENOENT ? STATUS_OK : FAIL_ERRNO(error, "cannot read %s", metrics->path);
    off_t end = measure_tail_through(metrics, step), done = 0;
    while (done < end) {
        if (sendfile(fileno(copy->stream), fileno(metrics->stream), &done, end - done) <= 0)
            return FAIL_ERRNO(error, "cannot copy %s", metrics->path);
    }
    return STATUS_OK;
}

enum status metrics_take_over(struct metrics *metrics, const char *folder, int64_t step,
                              struct error *error)
{
    struct new_file copy;
    TRY(path_join(metrics->path, folder, METRICS_FILE, error));
    TRY(new_file_open(&copy, folder, METRICS_FILE, error));
    enum status status = copy_through(metrics, step, &copy, error);
    metrics_close(metrics);
    TRY(new_file_close(&copy, status, error));
    if (!(metrics->stream = fopen(metrics->path, "ae")))
        return FAIL_ERRNO(error, "cannot write %s", metrics->path);
    return open_events(metrics, folder, step, error);
}

/* On NFS, a file that another machine has replaced no longer answers. */
bool metrics_were_taken_over(const struct metrics *metrics, const char *folder)
{
    char path[PATH_MAX];
    struct stat named, own;
    if (path_join(path, folder, METRICS_FILE, &(struct error){0}) || stat(path, &named) != 0)
        return false;
    return fstat(fileno(metrics->stream), &own) != 0 || own.st_ino != named.st_ino;
}

int64_t metrics_last_step(const char *folder)
{
    struct metrics metrics = {0};
    if (path_join(metrics.path, folder, METRICS_FILE, &(struct error){0}) == STATUS_OK)
        metrics.stream = fopen(metrics.path, "re");
    if (metrics.stream)
        measure_tail_through(&metrics, INT64_MAX);
    metrics_close(&metrics);
    return metrics.resumed_step;
}

enum status metrics_sync(struct metrics *metrics, struct error *error)
{
    if (fsync(fileno(metrics->stream)) != 0 && errno != EINVAL)
        return FAIL_ERRNO(error, "cannot write %s", metrics->path);
    return STATUS_OK;
}

void metrics_close(struct metrics *metrics)
{
    if (metrics->stream)
        fclose(metrics->stream);
    metrics->stream = NULL;
    events_close(&metrics->events);
}

/* JSON has no infinity and no NaN. */
static json_t *number(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

static json_t *describe_step(const struct record *record)
{
    const struct step_sums *sums = &record->sums;
    /* clang-format off */
    return json_pack("{sI so so so so so sb so so so so so si}",
        "step", (json_int_t)record->position.step,
        "loss", number(scores_loss(&sums->scores)),
        "mlm_loss", number(score_loss(&sums->scores.masked)),
        "nsp_loss", number(score_loss(&sums->scores.next)),
        "learning_rate", number(record->learning_rate),
        "gradient_norm", number(record->gradient_norm),
        "skipped", record->skipped,
        "epoch", number(record->position.epochs),
        "sequences_per_s", number(sums->sequences / record->seconds),
        "tokens_per_s", number(sums->tokens / record->seconds),
        "model_flops_per_s", number(sums->flops / record->seconds),
        "wait_share", number(record->times.waiting_seconds / record->times.seconds),
        "version", METRICS_VERSION);
    /* clang-format on */
}

static json_t *describe_held_out(const struct scores *scores)
{
    /* clang-format off */
    return json_pack("{so so so so so}",
        "held_out_loss", number(scores_loss(scores)),
        "held_out_mlm_loss", number(score_loss(&scores->masked)),
        "held_out_nsp_loss", number(score_loss(&scores->next)),
        "held_out_mlm_accuracy", number(scores->masked.correct / scores->masked.count),
        "held_out_nsp_accuracy", number(scores->next.correct / scores->next.count));
    /* clang-format on */
}

static enum status plot(struct events *events, json_t *line, int64_t step, struct error *error)
{
    const char *name;
    json_t *value;
    json_object_foreach (line, name, value) {
        double height = json_number_value(value) + json_is_true(value);
        if (!json_is_null(value) && strcmp(name, "step") != 0 && strcmp(name, "version") != 0)
            events_write(events, name, step, height);
    }
    return events_flush(events, error);
}

/* Takes `line`, which may be NULL. */
static enum status write_line(struct metrics *metrics, json_t *line, const struct scores *held_out,
                              struct error *error)
{
    enum status status = STATUS_OK;
    if (!line || (held_out->masked.count > 0 &&
                  json_object_update_new(line, describe_held_out(held_out)) != 0))
        status = FAIL_MEMORY(error, "the metrics");
    else if (json_dumpf(line, metrics->stream, JSON_REAL_PRECISION(9)) != 0 ||
             fputc('\n', metrics->stream) == EOF || fflush(metrics->stream) != 0)
        status = FAIL_ERRNO(error, "cannot write %s", metrics->path);
    else
        status = plot(&metrics->events, line, step_of(line), error);
    json_decref(line);
    return status;
}

enum status metrics_write(struct metrics *metrics, const struct record *record, struct error *error)
{
    if (record->position.step <= metrics->resumed_step)
        return STATUS_OK;
    TRY(write_line(metrics, describe_step(record), &record->held_out, error));
    /* NFS keeps lines on this machine until a descriptor is closed, and they would die with it. */
    int copy = metrics->has_successor ? dup(fileno(metrics->stream)) : -1;
    if (copy >= 0)
        close(copy);
    return STATUS_OK;
}

enum status metrics_keep(const char *checkpoint, const struct record *record, struct error *error)
{
    return file_save_json(checkpoint, KEPT_LINE_FILE, describe_step(record), error);
}

/* NULL if there is none of this step. */
static json_t *load_kept_line(const char *checkpoint, int64_t step)
{
    char path[PATH_MAX];
    if (path_join(path, checkpoint, KEPT_LINE_FILE, &(struct error){0}) != STATUS_OK)
        return NULL;
    json_t *line = json_load_file(path, 0, NULL);
    if (step_of(line) == step)
        return line;
    json_decref(line);
    return NULL;
}

bool metrics_lack(const struct metrics *metrics, const char *checkpoint, int64_t step)
{
    json_t *line = metrics->resumed_step < step ? load_kept_line(checkpoint, step) : NULL;
    bool is_kept = line != NULL;
    json_decref(line);
    return is_kept;
}

enum status metrics_restore(struct metrics *metrics, const char *checkpoint, int64_t step,
                            const struct scores *held_out, struct error *error)
{
    return write_line(metrics, load_kept_line(checkpoint, step), held_out, error);
}
