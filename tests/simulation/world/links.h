/* A transport for timing. Each host has a link of the job's rate each way to one switch, and frames
 * queue for both links that they cross. Payloads arrive as zeros, unless they are tiny. */
#pragma once

#include "tests/simulation/world/job.h"

/* Makes both ends of a connection. */
void timed_links_join(struct host *const hosts[2], const struct route *const routes[2],
                      struct conn *conns[2]);
