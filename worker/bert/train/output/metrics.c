#include "worker/bert/train/output/metrics.h"

#include <math.h>

enum {
    METRICS_VERSION = 1
};

enum status metrics_open(struct metrics *metrics, const char *folder, struct error *error)
{
    TRY(path_join(metrics->path, folder, "metrics.jsonl", error));
    metrics->stream = fopen(metrics->path, "we");
    return metrics->stream ? STATUS_OK : FAIL_ERRNO(error, "cannot write %s", metrics->path);
}

void metrics_close(struct metrics *metrics)
{
    if (metrics->stream)
        fclose(metrics->stream);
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
        "step", (json_int_t)record->step,
        "loss", number(scores_loss(&sums->scores)),
        "mlm_loss", number(score_loss(&sums->scores.masked)),
        "nsp_loss", number(score_loss(&sums->scores.next)),
        "learning_rate", number(record->learning_rate),
        "gradient_norm", number(record->gradient_norm),
        "skipped", record->skipped,
        "epoch", number(record->epoch),
        "sequences_per_s", number(sums->scores.next.count / record->seconds),
        "tokens_per_s", number(sums->tokens / record->seconds),
        "model_flops_per_s", number(sums->flops / record->seconds),
        "wait_share", number(sums->waiting_seconds / sums->seconds),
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

enum status metrics_write(struct metrics *metrics, const struct record *record, struct error *error)
{
    json_t *line = describe_step(record);
    enum status status = STATUS_OK;
    if (!line || (record_has_held_out(record) &&
                  json_object_update_new(line, describe_held_out(&record->held_out)) != 0))
        status = FAIL_MEMORY(error, "the metrics");
    else if (json_dumpf(line, metrics->stream, JSON_REAL_PRECISION(9)) != 0 ||
             fputc('\n', metrics->stream) == EOF || fflush(metrics->stream) != 0)
        status = FAIL_ERRNO(error, "cannot write %s", metrics->path);
    json_decref(line);
    return status;
}
