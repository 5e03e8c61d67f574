/* Where a worker machine stands in its job. Once a job has assembled it notices failures itself,
 * and a launcher's notice might reach the next job. So workers tell the daemon that started them.
 */
#pragma once

#include <stdbool.h>

enum standing {
    STANDING_OUTSIDE,  /* it has not joined yet */
    STANDING_MEMBER,   /* or it was, until it was lost or the job failed */
    STANDING_MOVED,    /* a member that has lost a scheduler says so with each heartbeat */
    STANDING_LEFT,     /* in good order, while the job went on */
    STANDING_FINISHED, /* it saw the job end well */
};

/* The watch is a descriptor, or -1. Reading gives false when there is nothing new. */
int standing_watch_open(const char *machine_key);
bool standing_watch_read(int watch, enum standing *standing);

/* Does nothing if the key is empty. */
void standing_announce(const char *machine_key, enum standing standing);
