/* A worker's part in the life cycle: its groups, and its embedded engines. Nothing here waits.
 * Calls come from the progress thread, or from a thread that has locked its loop. */
#pragma once

#include "worker/lib/worker_state.h"

/* These two need no lock. The first starts to join the job, and borrows the settings. On failure
 * too, the caller stops the worker, and then closes its member. */
enum status worker_start(struct worker *worker, const struct settings *settings,
                         struct error *error);
void worker_stop(struct worker *worker);

/* Makes the runtime's `local`, if the machine has several processes. */
enum status worker_make_local(struct worker *worker, struct interrupt interrupt,
                              struct error *error);

/* Opens the job's own group, once it has its geometry and the machine's processes have met. */
enum status worker_open_job(struct worker *worker, struct error *error);

/* `ranks` are those of the callers' job. The group is open once the scheduler has answered, and the
 * worker's to free. */
enum status worker_add_group(struct worker *worker, const uint32_t *ranks, uint32_t size,
                             const char *name, double stall_timeout, struct group **added,
                             struct error *error);

/* Its operations must have finished. The caller may not use it again. */
void worker_leave_group(struct worker *worker, struct group *group);
