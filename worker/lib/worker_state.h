/* What worker.c and generations.c share. */
#pragma once

#include "server/engines.h"
#include "worker/lib/group.h"

/* See generations.h. */
struct generations {
    struct group *callers_job; /* NULL at first. If it is not the worker's job, it is retired */
    bool is_agreed; /* the latest, and it is not about to end; set with member_signal() */
    bool is_invited;
    bool is_finishing;

    uint64_t commits;           /* that are known to count */
    uint64_t stateless_commits; /* a newcomer has the job's state once there are more */

    struct {
        struct request *request; /* NULL but in a commit */
        uint64_t number;
        uint8_t regroups; /* whether any rank wants the job to, after this commit */
        uint32_t generation;
    } commit;
};

struct worker {
    struct member member;
    struct runtime runtime;
    struct engines engines;
    struct task pace_report;

    struct group *job; /* the first of the latest generation's groups */
    uint32_t request_count;
    uint32_t last_group_id;
    uint32_t closed_groups[MAX_CLOSED_GROUPS], closed_count; /* a ring of the latest ids */
    struct fifo early; /* local messages for groups that are not open here yet */

    struct generations generations;

    bool is_open;      /* the machine's processes have met */
    bool has_geometry; /* set with member_signal(); the job has its roster from then on */
    bool is_paused;
    double paused_at;
};
