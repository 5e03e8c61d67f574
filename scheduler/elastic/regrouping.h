/* Takes an elastic job from one set of workers to the next. Each set is a *generation*, in which
 * the survivors keep their order and newcomers follow them. A loss starts one at once, and a
 * newcomer at the workers' next commit.
 *
 * A generation is *agreed* once all of its nodes are ready. A commit then counts if any worker has
 * seen it finish, since that shows that all had made it. */
#pragma once

#include "scheduler/life_cycle.h"

/* Whether the loss of a worker machine need not end the job. */
bool regrouping_is_possible(const struct scheduler *scheduler);

/* Goes on without the worker's machine, if enough are left. `error` comes in as the cause.
 * `is_gone` if the machine has exited or is about to, and is not merely out of reach. */
enum status regrouping_expel(struct scheduler *scheduler, const struct peer *worker, bool is_gone,
                             double now, struct error *error);

/* Starts a generation of the workers that have seats. The job has stood still `since` then. */
enum status regrouping_begin(struct scheduler *scheduler, const char *cause, double since,
                             struct error *error);

/* The worker wants the job to go on without it. */
enum status regrouping_hear_departure(struct scheduler *scheduler, struct peer *worker,
                                      const Gs__Goodbye *goodbye, double now, struct error *error);

void regrouping_hear_ready(struct scheduler *scheduler, const Gs__Ready *ready);
enum status regrouping_hear_all_ready(struct scheduler *scheduler, double now, struct error *error);
enum status regrouping_hear_at_commit(struct scheduler *scheduler, const Gs__Generation *generation,
                                      double now, struct error *error);

/* Lets newcomers in, and gives up on a job that has long had too few workers. */
enum status regrouping_tick(struct scheduler *scheduler, double now, struct error *error);
