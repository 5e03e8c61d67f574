/* A process's lanes in one group. They outlast epochs. Those of the job itself have connections of
 * their own, and those of any other group have streams. No loop that they use may be running, but
 * the caller's. */
#pragma once

#include "worker/lib/runtime.h"

enum {
    VOTE_PLACE = MAX_LANES * ORDER_COUNT
};

/* Zero it. */
struct lanes {
    struct lane_place {
        struct lane *lane; /* NULL where the process has none */
        uint32_t id;
        struct conn **streams;
    } places[VOTE_PLACE + 1];
    uint32_t stream_count; /* of each lane */
};

static inline struct lane *lanes_data(const struct lanes *lanes, uint64_t index, enum order order)
{
    return lanes->places[index * ORDER_COUNT + order].lane;
}

static inline struct lane *lanes_vote(const struct lanes *lanes)
{
    return lanes->places[VOTE_PLACE].lane;
}

/* On failure too, the caller closes them. */
enum status lanes_open(struct lanes *lanes, const struct group_info *group, struct error *error);
void lanes_close(struct lanes *lanes);

/* `roster` is the group's for this epoch. On failure too, the caller disconnects them. */
enum status lanes_connect(struct lanes *lanes, const struct group_info *group,
                          const struct roster *roster, struct error *error);
void lanes_disconnect(struct lanes *lanes);

void lanes_abandon(struct lanes *lanes);
bool lanes_are_quiet(const struct lanes *lanes);
