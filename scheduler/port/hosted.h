/* A scheduler on a thread of a worker, for a job that has no scheduler daemon. */
#pragma once

#include <stdatomic.h>

#include "scheduler/port/service.h"

/* Zero it first. */
struct hosted_scheduler {
    const struct settings *settings;
    struct service *service; /* the thread's, while that runs */
    pthread_t thread;
    bool has_thread;
    atomic_bool job_has_assembled, dismissed;
};

/* Does nothing unless the settings make this worker the host, or leave it open who is. Then the
 * thread stands by to take the scheduler's address until the job has assembled. */
enum status hosted_scheduler_start(struct hosted_scheduler *hosted, const struct settings *settings,
                                   struct error *error);

static inline void hosted_scheduler_note_assembly(struct hosted_scheduler *hosted)
{
    hosted->job_has_assembled = true;
}

void hosted_scheduler_stop(struct hosted_scheduler *hosted);
