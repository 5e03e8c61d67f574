/* Monotonic time, in seconds. */
#pragma once

#include <time.h>

double clock_now(void);

/* A time or a duration in the form that system calls take. */
struct timespec clock_timespec(double seconds);

/* Milliseconds from now until `deadline`, rounded up, for poll(). */
int clock_ms_until(double deadline);
