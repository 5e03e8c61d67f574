/* The program that the workers run: groups and their operations, each worker's own order of
 * submitting them, and a check of every element of every result. */
#pragma once

#include "tests/simulation/world/job.h"

/* Make one of the three before the job runs. Sizes are of one block. */
void workload_draw(uint32_t workers, uint32_t most_bytes);
void workload_of_one_tensor(uint32_t workers, uint32_t bytes);

/* One collective, or two at once. Each has `bytes` in its larger buffer. */
void workload_to_time(uint32_t workers, const enum collective kinds[2], uint64_t bytes);

/* Does what the worker's main thread would do now: it checks the results that have come, starts
 * operations soon, and leaves the groups and the job that it is done with. */
void workload_follow(struct host *worker);

bool workload_is_idle(const struct host *worker);
bool workload_is_done(const struct host *worker);
void workload_print_pending(void);
