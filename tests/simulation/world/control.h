/* The connections to the scheduler, in place of scheduler_connection.c and ZeroMQ. */
#pragma once

#include "tests/simulation/world/job.h"

void control_start_daemon(void);

/* For a host whose scheduler has just gone. */
void control_hang_up(const struct host *host);

/* Whatever is on its way in either direction is lost, and the host soon connects again. */
void control_reset(struct host *host);
