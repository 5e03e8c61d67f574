/* The periods that follow from GRADSUM_TIMEOUT, so that an outage shorter than it is only a pause.
 *
 * TCP doubles its wait after each loss, and may sit out a timeout long after a path has healed. So
 * a silent connection is given up early, and new ones are tried at a steady pace. */
#pragma once

#include <math.h>

/* From this round trip on, a path is a long one. */
#define LONG_ROUND_TRIP 0.02

/* How long one try to connect may take. */
static inline double timing_retry(double timeout)
{
    return fmin(fmax(timeout / 8, 0.25), 1);
}

/* How long data may go unacknowledged. A crowded switch can drop a packet several times over. */
static inline double timing_data_silence(double timeout)
{
    return fmax(timeout / 4, fmin(timeout, 2));
}

/* The silence that such an outage can cause, from the last heartbeat to the next connection. */
static inline double timing_longest_silence(double timeout, double heartbeat_interval)
{
    return timeout + heartbeat_interval + 2 * timing_retry(timeout);
}
