/* Turns what torchrun, mpirun or srun tells a process into the settings that place it in a job. */
#pragma once

#include <stdbool.h>

#include "common/base/status.h"

enum {
    PLACEMENT_MOST_ENTRIES = 10,
    PLACEMENT_ENTRY_SIZE = 288,
};

struct placement {
    bool has_siblings; /* the launcher has started each of this machine's processes */
    int count;
    char entries[PLACEMENT_MOST_ENTRIES][PLACEMENT_ENTRY_SIZE]; /* NAME=value */
};

/* Gives the variables that `environment` lacks. There are none if no launcher started several
 * processes, if ranks are already set, or if DMLC_NUM_WORKER describes some other job. */
enum status placement_read(char *const *environment, struct placement *placement,
                           struct error *error);

/* The value in a list of NAME=value that ends with NULL. The first entry for a name wins, and an
 * empty value gives NULL. */
const char *environment_lookup(char *const *environment, const char *name);

/* As environment_lookup(), among the placement's variables. */
const char *placement_lookup(const struct placement *placement, const char *name);
