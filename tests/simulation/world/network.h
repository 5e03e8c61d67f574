/* A transport that delays every frame, and is as harsh as conn.h allows. It may read a borrowed
 * payload as late as its arrival, spoils a received one as soon as it may, and fails the job if
 * a window overruns a ring. */
#pragma once

#include "tests/simulation/job.h"

/* Gives the host's mesh its connections for its roster. Peers may come to that epoch later. */
void network_connect(struct host *host);

/* Silences the connection to a server daemon on which a frame last arrived, if there is one. */
void network_break(void);
