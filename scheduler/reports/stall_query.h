/* Explains a stall: when a worker has long waited for an operation, all members of its group are
 * asked whether they have submitted it. One stall query runs at a time. */
#pragma once

#include "scheduler/groups.h"

/* Set the first, and zero the rest. */
struct stall_query {
    const struct groups *groups;
    uint32_t number; /* of the latest */
    bool is_open;
    double deadline;
    uint32_t asked_count, answer_count;
    struct error complaint; /* with STATUS_OK unless the worker has given up */

    uint32_t group;
    char name[MAX_NAME_BYTES + 1];
    uint64_t ordinal;

    uint32_t laggard; /* the lowest rank that has not submitted it, and waits for something else */
    char laggard_awaits[512];
};

/* Asks the workers, unless a query is under way or has already explained this. */
void stall_query_open(struct stall_query *query, const Gs__Stall *stall, double now);

void stall_query_note(struct stall_query *query, struct peer *worker,
                      const Gs__StallAnswer *answer);

/* Once all have answered or had their time, logs the finding, or fails with it if the worker has
 * given up. */
enum status stall_query_close_if_due(struct stall_query *query, double now, struct error *error);
