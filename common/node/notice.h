/* Tells a job that is still assembling about a node that will never join it, so that the others
 * need not wait out GRADSUM_JOIN_TIMEOUT to learn less. */
#pragma once

#include "common/settings/settings.h"

/* Tries for `patience` seconds to reach the scheduler, if the settings, which may be faulty, say
 * where it is. */
void notice_send_within(const struct settings *settings, enum role role, const struct error *cause,
                        double patience);

/* For a process that is about to exit. */
static inline void notice_send(const struct settings *settings, enum role role,
                               const struct error *cause)
{
    notice_send_within(settings, role, cause, 1);
}

/* Where a worker machine stands in its job. */
enum standing {
    STANDING_OUTSIDE,  /* it has not joined yet */
    STANDING_MEMBER,   /* or it was, until it was lost or the job failed */
    STANDING_LEFT,     /* in good order, while the job went on */
    STANDING_FINISHED, /* it saw the job end well */
};

/* Once a job has assembled it notices failures itself, and a notice might reach the next job. So
 * workers tell the daemon that started them, if the key is not empty. The watch is a descriptor, or
 * -1. Reading gives false when there is nothing new. */
int standing_watch_open(const char *machine_key);
bool standing_watch_read(int watch, enum standing *standing);
void standing_announce(const char *machine_key, enum standing standing);
