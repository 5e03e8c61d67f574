/* A rank's part of the cores and memory that it shares with other ranks of the job. */
#pragma once

#include "worker/apps/bert/train/job.h"

struct rank_resources {
    int cores; /* at least 1 */
    uint64_t memory_bytes;
};

/* Every rank calls it. */
enum status rank_resources_find(struct job *job, struct rank_resources *resources,
                                struct error *error);
