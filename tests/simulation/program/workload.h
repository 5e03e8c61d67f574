/* The program that the workers run: operations, each worker's own order of submitting them, and a
 * check of every element of every result. */
#pragma once

#include "tests/simulation/job.h"

/* Make one of the two before the job runs. Sizes are of one block. */
void workload_draw(uint32_t workers, uint32_t most_bytes);
void workload_of_one_tensor(uint32_t workers, uint32_t bytes);

void workload_start(struct host *worker);

/* Checks the results that have come, and says goodbye after the last. */
void workload_collect(struct host *worker);

bool workload_is_idle(const struct host *worker);
bool workload_is_done(const struct host *worker);
void workload_print_pending(void);
