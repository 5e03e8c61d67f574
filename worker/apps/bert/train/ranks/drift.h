/* Every rank applies the same sums to the same weights, so all have the same bits. This finds out
 * when they do not, as after an error in one machine's memory. */
#pragma once

#include "worker/apps/bert/train/checkpoint/extras.h"
#include "worker/apps/bert/train/job.h"

/* Whether a run compares after this step, besides before each save. It does so early, so that a
 * fault in the setup costs little. */
bool drift_check_is_due(int64_t step);

/* Every rank calls it. `found` becomes the same on all: a failure that names the first parameter
 * whose digest differs, or STATUS_OK. The shared extras count as one more, and as the only one
 * where each rank has a model of its own. */
enum status drift_find(struct job *job, struct bert_model *model, const struct extras *extras,
                       struct error *found, struct error *error);
