/* What two queries to a job say: each node's rates, and who holds the others up.
 *
 * All ranks finish an operation together, so the one that is last to be ready spends the least time
 * waiting. Each rank measures that by its own clock. */
#pragma once

#include "common/control/roster.h"

enum condition {
    CONDITION_ASSEMBLING,
    CONDITION_MEASURING,
    CONDITION_SILENT, /* the blamed nodes do not answer */
    CONDITION_LATE,   /* the others wait for the blamed ranks */
    CONDITION_STUCK,
    CONDITION_IDLE,
    CONDITION_EVEN,
};

struct node_report {
    const Gs__NodeStatus *node_status;
    bool is_server;
    char label[LABEL_SIZE];
    const char *transport;
    bool has_rates; /* a worker that has answered both times */
    double bytes_per_second, operations_per_second;
    double waiting; /* a fraction of the time */
    bool is_blamed;
};

/* It borrows from the later overview. */
struct report {
    const Gs__Overview *overview;
    struct node_report *nodes; /* as the overview's; to be freed */
    enum condition condition;
    char finding[1024]; /* a sentence */
};

/* False if the job has begun to carry tensors in between, or has been started again. */
bool report_is_possible(const Gs__Overview *earlier, const Gs__Overview *later);

enum status report_make(const Gs__Overview *earlier, const Gs__Overview *later,
                        struct report *report, struct error *error);
