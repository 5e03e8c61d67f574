/* A set of ranks that communicate: the job itself, or some of its ranks. It has a pipeline and
 * lanes of its own, and shares all else with the process's other groups. It belongs to the progress
 * thread, but for its pipeline's intake and stages. */
#pragma once

#include "worker/lib/pipeline.h"

struct group {
    struct group_info info;
    struct lanes lanes;
    struct pipeline pipeline;
    uint32_t *ranks; /* the job's, in the group's order; NULL for the job itself */
    uint32_t size;

    uint32_t request; /* by which the scheduler's answer names it */
    bool has_lanes;   /* and its id, with group_open_lanes() */
    bool is_open;     /* set with member_signal() */
    bool is_leaving;  /* its caller is done with it */
    struct timer goodbye;
    uint32_t goodbye_epoch; /* the last in which it has said that */
    struct group *newer;
};

/* NULL without memory. With no `ranks` it is the job itself. */
struct group *group_create(struct runtime *runtime, const uint32_t *ranks, uint32_t size,
                           const char *name, double stall_timeout);

/* It must be disconnected. `is_spent` if every rank has finished with it. */
void group_destroy(struct group *group, bool is_spent);

/* Asks the scheduler for its id. */
enum status group_join(struct group *group, uint32_t request, struct error *error);

/* Tells a new scheduler all that it has asked and been told. */
void group_restate(struct group *group);

/* Once the job has its geometry, these give it a roster and lanes, and then all else. */
enum status group_open_lanes(struct group *group, struct error *error);
enum status group_open(struct group *group, struct error *error);

enum status group_connect(struct group *group, struct error *error);

/* For a disconnected group whose generation is over. */
void group_retire(struct group *group);

/* For a group other than the job, whose operations have finished. Its lanes may still have to serve
 * the other ranks, so it lasts until the scheduler closes it. */
void group_leave(struct group *group);
