/* Starts and ends the processes of workers and servers, which run the real life cycle. */
#pragma once

#include "tests/simulation/world/job.h"

/* It joins the job soon. */
void host_add(bool is_server);

/* The process ends, and its connections close. */
void host_exit(struct host *host);
