/* Explains a stall: when a worker has long waited for an operation, all are asked whether they have
 * submitted it. One stall query runs at a time. */
#pragma once

#include "scheduler/membership.h"

/* Zero it. */
struct stall_query {
    uint32_t number; /* of the latest */
    bool is_open;
    double deadline;
    uint32_t answer_count;
    struct error complaint; /* with STATUS_OK unless the worker has given up */

    char name[MAX_NAME_BYTES + 1];
    uint64_t ordinal;

    uint32_t laggard; /* the lowest rank that has not submitted it, and waits for something else */
    char laggard_awaits[512];
};

/* Fills in the question for all workers, which borrows from the stall query; or gives false if one
 * is under way, or has already explained this. */
bool stall_query_open(struct stall_query *query, const Gs__Stall *stall, double now,
                      Gs__StallQuery *question);

void stall_query_note(struct stall_query *query, struct peer *worker,
                      const Gs__StallAnswer *answer);

/* Once all have answered or had their time, logs the finding, or fails with it if the worker has
 * given up. */
enum status stall_query_close_if_due(struct stall_query *query, const struct membership *membership,
                                     double now, struct error *error);
