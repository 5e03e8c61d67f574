/* The connections to the scheduler, in place of scheduler_connection.c and ZeroMQ. */
#pragma once

#include "tests/simulation/world/job.h"

void control_start_scheduler(void);

/* Whatever is on its way in either direction is lost, and the host soon connects again. */
void control_reset(struct host *host);
