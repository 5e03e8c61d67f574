/* Local steps, as in Streaming DiLoCo. Each rank trains its own copy of the model. The job's
 * weights are the *anchor*, and the ranks' mean change from it is the gradient of an outer Nesterov
 * step.
 *
 * The weights are cut into fragments, which take evenly spaced *turns*. At a turn, the fragment
 * that has been travelling is applied, and the next sets out. What a rank has learnt meanwhile
 * stays on top of the new anchor. The state holds what this rank has sent, but not what came back,
 * so after resuming or regrouping the fragment is simply sent again. Steps count the whole ones. */
#pragma once

#include "worker/apps/bert/train/checkpoint/extras.h"
#include "worker/apps/bert/train/job.h"
#include "worker/apps/bert/train/options.h"

struct local_steps;

/* All of these outlive it. */
struct local_steps_setup {
    struct job *job;
    struct bert_model *model;
    struct extras *extras;
    const struct train_options *options;
};

/* If it has set `local`, that must be closed even after a failure. */
enum status local_steps_open(const struct local_steps_setup *setup, struct local_steps **local,
                             struct error *error);

/* Called after job_leave() or job_regroup(). Also takes NULL. */
void local_steps_close(struct local_steps *local);

/* Once the model has its weights. They become the anchor, unless the run has one. */
enum status local_steps_begin(struct local_steps *local, struct error *error);

/* Starts the fragment that travels after `step`, unless that has been done. */
enum status local_steps_send(struct local_steps *local, int64_t step, struct error *error);

/* Whether that step ends with a turn. `local` may be NULL. */
bool local_steps_has_turn(const struct local_steps *local, int64_t step);

/* A turn in two parts, before the step's commit and after its update. Only the first needs the
 * other ranks. */
enum status local_steps_await(struct local_steps *local, struct error *error);
enum status local_steps_turn(struct local_steps *local, int64_t step, struct error *error);

/* After the last step: gives every rank the mean of all ranks' weights. It may be repeated. */
enum status local_steps_merge(struct local_steps *local, struct error *error);
