/* The job's groups, the first of which is the job itself. Each gets an id, and its tensors theirs.
 * No server hears of a group from here: its members tell the servers all they need. */
#pragma once

#include "scheduler/membership.h"
#include "scheduler/tensors.h"

struct group {
    uint32_t id;
    char name[MAX_NAME_BYTES + 1];
    uint64_t digest;
    uint8_t *members, *joined; /* a bit for each rank; both NULL for the job itself */
    uint32_t size;
    struct tensors tensors;

    /* Of the ranks that have left it, those that had submitted least of each order. */
    struct departure {
        const struct peer *who; /* NULL while there is none */
        uint64_t submitted[ORDER_COUNT];
    } departures[ORDER_COUNT];
    uint32_t leaving_count;
    uint32_t goodbye_count, goodbye_epoch;
    struct group *newer;
};

/* Set the first, and zero the rest. All calls are for a job that has assembled. */
struct groups {
    const struct membership *membership;
    struct group job;
    uint32_t count, last_id; /* beside the job */
};

void groups_free(struct groups *groups);

/* Forgets all, and gives the job's new id. Messages about the old ones are ignored from then on. */
uint32_t groups_start_over(struct groups *groups);

/* NULL unless it is live. */
const struct group *groups_find(const struct groups *groups, uint32_t id);
bool group_has(const struct group *group, uint32_t rank);

/* Puts the group's name in front of the message, unless it is the job itself. */
void groups_name_in(const struct groups *groups, uint32_t id, struct error *error);

/* Each takes a worker's message, and answers whoever must know. */
enum status groups_join(struct groups *groups, struct peer *worker, const Gs__GroupJoin *join,
                        struct error *error);
enum status groups_declare(struct groups *groups, struct peer *worker, const Gs__Declare *declare,
                           struct error *error);
enum status groups_leave(struct groups *groups, struct peer *worker, const Gs__Leaving *leaving,
                         struct error *error);

/* For a group that every member has said goodbye to. */
void groups_close(struct groups *groups, uint32_t id);

/* For a goodbye of the present epoch, to a group other than the job. */
void groups_say_goodbye(struct groups *groups, const struct peer *worker,
                        const Gs__Goodbye *goodbye);
