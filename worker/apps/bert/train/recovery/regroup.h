/* The trainer's part when an elastic job loses or gains machines. Survivors go back to the last
 * whole step, which a commit has made the same on all, and share its samples out anew. */
#pragma once

#include "worker/apps/bert/train/trainer.h"

/* What the ranks have, when they first meet and after each regrouping. */
struct census {
    bool is_running;    /* rank 0 has a state to go on from */
    bool has_newcomers; /* some rank has none */
};

/* Every rank calls it before anything else that communicates. */
enum status regroup_take_census(struct trainer *trainer, struct census *census,
                                struct error *error);

/* After STATUS_REGROUPED: takes the new ranks, and drops all that is not part of a whole step. A
 * rank that has become rank 0 takes over the output. */
enum status regroup_recover(struct trainer *trainer, struct error *error);

struct signalled_machines {
    bool all, own;
};

/* Every rank calls it. A machine has had a signal if any of its ranks has. */
enum status regroup_find_signalled(struct job *job, struct signalled_machines *signalled,
                                   struct error *error);
