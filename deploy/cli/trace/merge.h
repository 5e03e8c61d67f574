/* Joins the ranks' traces. A rank alone cannot tell waiting for another from waiting for its turn
 * or for the network; here each operation's last rank is known, and that time is given its name.
 * Memory follows the number of operations, not the size of the files. */
#pragma once

#include <stdio.h>

#include "deploy/cli/trace/source.h"

/* For the operations of which a rank was the last to be ready. */
struct lateness {
    uint64_t count;
    double microseconds; /* after the first rank, summed */
};

struct merge {
    const struct source *sources; /* of one job, and of different ranks */
    size_t source_count;
    json_int_t clock_error; /* the largest; a rank that is late by less than twice it is not */

    /* The findings. Zero them, with one `lateness` for each source. */
    uint64_t operation_count; /* that are in every source */
    struct lateness *lateness;
};

enum status merge_write(struct merge *merge, FILE *file, struct error *error);
