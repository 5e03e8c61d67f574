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
