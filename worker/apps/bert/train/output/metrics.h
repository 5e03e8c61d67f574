/* metrics.jsonl: one line of JSON for each step, in the file as soon as the step is known.
 * TensorBoard gets the same numbers. */
#pragma once

#include "common/base/files.h"
#include "worker/apps/bert/train/output/events.h"
#include "worker/apps/bert/train/output/record.h"

#define METRICS_FILE "metrics.jsonl"

struct metrics {
    FILE *stream;
    char path[PATH_MAX];
    int64_t resumed_step; /* of the last line that metrics_open() kept, or 0 */
    bool has_successor;   /* the caller's to set: another rank would take over from this one */
    struct events events;
};

/* Keeps the lines that the file has for the first `step` steps. */
enum status metrics_open(struct metrics *metrics, const char *folder, int64_t step,
                         struct error *error);

/* Likewise, but goes on in a copy that takes the file's name. The rank that wrote it until now may
 * still be alive, and whatever it adds from here on is seen by nobody. */
enum status metrics_take_over(struct metrics *metrics, const char *folder, int64_t step,
                              struct error *error);

/* Whether another rank has done that to this one. */
bool metrics_were_taken_over(const struct metrics *metrics, const char *folder);

/* The step of the last line in a folder's file, or 0. */
int64_t metrics_last_step(const char *folder);

enum status metrics_sync(struct metrics *metrics, struct error *error);

/* It skips a step whose line the file was opened with. */
enum status metrics_write(struct metrics *metrics, const struct record *record,
                          struct error *error);

/* Keeps a step's line in a checkpoint's folder, for when it cannot be sure to reach the file. */
enum status metrics_keep(const char *checkpoint, const struct record *record, struct error *error);

/* Whether the checkpoint keeps the line of its step, and the file was opened without it. */
bool metrics_lack(const struct metrics *metrics, const char *checkpoint, int64_t step);

/* Writes that line, with the held-out scores unless they are all zero. */
enum status metrics_restore(struct metrics *metrics, const char *checkpoint, int64_t step,
                            const struct scores *held_out, struct error *error);

/* Also takes zeroed metrics. */
void metrics_close(struct metrics *metrics);
