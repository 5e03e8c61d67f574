/* Turns what a launcher tells a process into the settings that place it in a job. Processes that
 * were started together either form one job or are refused. */
#pragma once

#include <stdbool.h>

#include "common/base/status.h"
#include "common/settings/environment.h"
#include "common/settings/launchers.h"

enum {
    PLACEMENT_MOST_ENTRIES = 12,
    PLACEMENT_ENTRY_SIZE = 288,
};

struct placement {
    long rank, size;   /* the launcher's; 0 unless it gives this process its place */
    bool has_siblings; /* it has started each of this machine's processes */
    int count;
    char entries[PLACEMENT_MOST_ENTRIES][PLACEMENT_ENTRY_SIZE]; /* NAME=value */
};

/* Gives the variables that `environment` lacks. There are none if no launcher started several
 * processes, or if BytePS's variables already put them in one job. */
enum status placement_read(char *const *environment, struct placement *placement,
                           struct error *error);

/* As environment_lookup(), among the placement's variables. */
const char *placement_lookup(const struct placement *placement, const char *name);
