/* Monotonic time, in seconds. */
#pragma once

#include <stdbool.h>
#include <time.h>

/* A process that runs this late was suspended, perhaps with its whole job, and takes the silence of
 * that time for its own. */
#define OVERSLEPT_SECONDS 1.0

double clock_now(void);

/* A time or a duration in the form that system calls take. */
struct timespec clock_timespec(double seconds);

/* Milliseconds from now until `deadline`, rounded up, for poll(). */
int clock_ms_until(double deadline);

/* A time limit that stands still while the process is suspended. Check it twice a second. */
struct countdown {
    double left;
    double checked_at;
};

struct countdown countdown_start(double seconds);
bool countdown_is_over(struct countdown *countdown);
