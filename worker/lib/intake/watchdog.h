/* The deadline for operations that make no progress although every node is alive, as when a rank
 * never submits its part. It runs on the progress thread, and only while something is pending. */
#pragma once

#include "common/base/clock.h"
#include "worker/lib/intake/intake.h"

struct watchdog {
    struct timer timer;
    struct intake *intake;
    double timeout;
    bool has_seen;
    struct progress seen; /* of the oldest operation */
    struct countdown patience;
    bool warned;
};

void watchdog_open(struct watchdog *watchdog, struct intake *intake);
void watchdog_close(struct watchdog *watchdog);

/* Something may be pending. */
void watchdog_wake(struct watchdog *watchdog);
