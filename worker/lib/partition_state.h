/* One partition's state on one rank: what the local stage and the lanes are asked to do. */
#pragma once

#include "worker/lib/intake/request.h"
#include "worker/lib/lane/lanes.h"
#include "worker/lib/order/cut.h"
#include "worker/lib/order/local_message.h"

struct partition_state {
    struct request *request;
    struct partition partition;
    struct step step;
    bool is_paired; /* these three as in the command to enter */
    uint8_t pairing, lane_part;
    struct partition_times times; /* if its request is being traced */

    struct segment *segments; /* room for one on each lane */
    atomic_uint open_segments;
    struct loop *loop; /* `task` is posted here when the last of them has returned */
    struct task *task;
};

/* Fills in the partition and the step for the request's next partition. */
void partition_state_plan(struct partition_state *state, const struct roster *roster,
                          struct request *request, const struct local_message *command);

/* Appends this rank's slice to the lanes. `number` counts the steps of the request's order. */
void partition_state_send(struct partition_state *state, const struct roster *roster,
                          const struct lanes *lanes, uint64_t number);
