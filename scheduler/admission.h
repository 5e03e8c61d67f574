/* What becomes of a request to join, in each of the scheduler's phases. */
#pragma once

#include "scheduler/life_cycle.h"

/* For a node that the scheduler does not know. Takes over the envelope. */
void admission_hear_join(struct scheduler *scheduler, uint64_t token, Gs__Envelope *envelope,
                         double now);

/* It tells a node that has no roster yet what it is waiting for. */
void admission_send_heartbeat(const struct scheduler *scheduler, struct peer *peer);
