/* The program that an elastic job's workers run: steps with a commit each, and after each
 * regrouping a broadcast of the state. It checks that survivors have applied the same steps, and
 * that there is only ever one job. */
#pragma once

#include "tests/simulation/world/job.h"

void training_draw(void);

/* Does what the worker's main thread would do now. */
void training_follow(struct host *worker);

/* It does so after its next step. */
void training_tell_to_leave(struct host *worker);

bool training_is_done(const struct host *worker);
