/* Runs one job from its start to its verdict. */
#pragma once

#include "tests/simulation/world/job.h"

/* With the workload that has been made. It fails unless the job ends as it should. */
void run_job(struct shape shape, struct tally *tally, bool verbose);
