/* The control plane: real messages to and from the real scheduler, in place of ZeroMQ and the
 * control client's thread. */
#pragma once

#include "tests/simulation/job.h"

void control_start_scheduler(void);

/* Takes a host, which from then on sends heartbeats. */
action control_join;

void control_post(struct host *host, const Gs__Envelope *envelope);

struct fault_sink control_faults(struct host *host);

/* What the library takes for its control client. */
static inline struct control *control_of(struct host *host)
{
    return (struct control *)host;
}
