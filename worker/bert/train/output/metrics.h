/* metrics.jsonl: one line of JSON for each step, in the file as soon as the step is known.
 * TensorBoard gets the same numbers. */
#pragma once

#include "common/base/files.h"
#include "worker/bert/train/output/events.h"
#include "worker/bert/train/output/record.h"

struct metrics {
    FILE *stream;
    char path[PATH_MAX];
    struct events events;
};

/* Keeps the lines that the file has for the first `step` steps. */
enum status metrics_open(struct metrics *metrics, const char *folder, int64_t step,
                         struct error *error);
enum status metrics_sync(struct metrics *metrics, struct error *error);
enum status metrics_write(struct metrics *metrics, const struct record *record,
                          struct error *error);

/* Also takes zeroed metrics. */
void metrics_close(struct metrics *metrics);
