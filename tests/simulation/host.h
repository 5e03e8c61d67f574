/* A host's life: its real loops, lanes, engines and pipeline, from epoch to epoch. */
#pragma once

#include "tests/simulation/job.h"

void host_open(struct host *host);

/* Takes a host that has a next roster. */
action host_follow_roster;

/* It has heard its verdict. */
void host_end(struct host *host);

/* The process ends, and its connections close. */
void host_exit(struct host *host);
