/* What all of a process's groups share, and what the parts of one group know of it. Unless noted,
 * it belongs to the progress thread, which is the mesh's loop 0. */
#pragma once

#include <sys/types.h>

#include "common/node/member.h"
#include "worker/lib/lane/lane.h"
#include "worker/lib/message/mailbox.h"
#include "worker/lib/observe/counters.h"
#include "worker/lib/order/local.h"

struct runtime {
    pid_t process;
    struct member *member;
    struct local *local;                    /* NULL for a machine's only process */
    uint64_t shared_stride;                 /* between groups' places in the machine's memory */
    struct window_share windows[MAX_LANES]; /* each belongs to the loop of that number */
    struct counters counters;
    struct mailbox mailbox;

    /* The sequencers' commands, of all groups. A machine's processes get them in one order, and
     * carry them out in it, so that NCCL's calls for different groups cannot deadlock. */
    struct fifo commands;
    bool halted;

    pthread_mutex_t stage_mutex; /* guards the opening and closing of stages, on any thread */
    void *device_state;          /* as in struct stage_params */
};

/* Fixed once the group is open. */
struct group_info {
    struct runtime *runtime;
    uint32_t id;
    bool is_job; /* or rather one generation of it */
    char name[MAX_NAME_BYTES + 1];
    _Atomic double stall_timeout; /* alone may change, on any thread */
    struct roster *roster; /* what it says of the ranks and the geometry holds in every epoch */
    struct loop *loop;     /* the progress thread's */
    struct fault_sink faults;
    uint32_t spare_part; /* of WHOLE_PART, that the spare servers sum in the latest epoch */
};

static inline bool group_is_job(const struct group_info *group)
{
    return group->is_job;
}
