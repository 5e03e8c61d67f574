/* A node's search for its job's scheduler, once it has lost that. Each machine's local rank 0 is a
 * *deputy*, which can take over. All nodes try them in the order of the ranks, and so meet at the
 * first that is alive. A deputy takes nobody before its own worker has come, since the scheduler
 * may be alive.
 *
 * A worker that is not taken gives up, for the job has gone on without it. A server may come back
 * at any time, so it keeps trying the scheduler that it lost too. It runs on the mesh's loop 0. */
#pragma once

#include "common/control/roster.h"
#include "common/node/control.h"

/* Zero it. */
struct search {
    bool is_on;
    double began_at;
    struct error cause;
    double lease_ends_at;
    bool may_return; /* to the scheduler that was lost */
    uint32_t turn;

    /* The scheduler that is being tried, and the last that has taken this node. A `deputy_port` of
     * 0 stands for that of the settings. */
    struct node tried, last;
};

/* For CONTROL_SILENT, CONTROL_LOST and CONTROL_DECLINED. It fails with the first cause when there
 * is nobody left to try. */
enum status search_go_on(struct search *search, struct control *control,
                         const struct settings *settings, const struct roster *roster,
                         const struct control_event *event, struct error *error);

/* For CONTROL_MOVED. */
enum status search_follow(struct search *search, struct control *control,
                          const struct settings *settings, const struct control_event *event,
                          struct error *error);

/* A scheduler has given this node a roster, or told it to stand by. */
void search_end(struct search *search);
