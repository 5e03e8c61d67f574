/* A transport whose frames take a random time, and whose payloads last no longer than conn.h
 * promises. */
#pragma once

#include "tests/simulation/world/job.h"

/* Makes both ends of a connection. */
void network_join(struct host *const hosts[2], const struct route *const routes[2],
                  struct conn *conns[2]);

/* Breaks the connection that last carried a chunk. At least one end sees that kind of fault. */
void network_break(enum link_fault_kind kind);
