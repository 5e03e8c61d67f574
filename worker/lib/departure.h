/* For the Python package, and no part of the public interface: leaves jobs in the background, and
 * when the process exits. Python tells its exit handlers no status, but the C library does.
 *
 * Any thread may call. A departure lasts as long as its process. */
#pragma once

#include <stdbool.h>

#include "gradsum.h"

struct departure;

/* Takes over the duty to finalize `job`. NULL if memory has run out. */
GRADSUM_API struct departure *gradsum_departure_create(gradsum_context *job);

enum departure_way {
    DEPARTURE_FINALIZE, /* with all other ranks; the default */
    DEPARTURE_LEAVE,    /* an elastic job goes on without this machine */
    DEPARTURE_GIVE_UP   /* likewise, at once: a cause aborts only this machine */
};

/* For an elastic job, before the departure begins. `job` is its latest context. */
GRADSUM_API void gradsum_departure_plan(struct departure *departure, gradsum_context *job,
                                        enum departure_way way);

/* Begins to finalize the job, unless that has begun. With a `cause` it first aborts the job. */
GRADSUM_API void gradsum_departure_begin(struct departure *departure, const char *cause);

/* Whether the job has been left within `seconds`. */
GRADSUM_API bool gradsum_departure_wait(struct departure *departure, double seconds);

/* Why the job failed, once it has been left. NULL if it ended well or was aborted from here, and
 * after the first call. */
GRADSUM_API const char *gradsum_departure_take_failure(struct departure *departure);

/* Leaves every job, as a process must that is about to exit with `status`. Returns the status to
 * exit with, which is 1 in place of 0 if a job has failed. A failing process aborts the job, or
 * only its machine if the job is elastic. */
GRADSUM_API int gradsum_depart_from_all(int status);

/* Has exit() do that, before the handlers that have been registered so far. */
GRADSUM_API void gradsum_depart_at_exit(void);
