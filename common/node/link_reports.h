/* Tells the scheduler what a node sees of its data connections, and tries ports for it. The
 * scheduler decides what follows. It runs on the mesh's loop 0. */
#pragma once

#include <pthread.h>

#include "common/net/mesh.h"
#include "common/node/control.h"

enum {
    LINK_FAULT_KINDS = LINK_FAULT_UNREACHABLE + 1
};

struct link_reports {
    struct mesh *mesh;
    struct control *control;
    struct task task;
    struct error closing; /* while the peer's port is being tried */

    pthread_mutex_t mutex; /* guards what follows */
    bool has_break;        /* one is enough to end an epoch */
    struct link_report {
        struct error first;
        struct fifo peers;
    } unsent[LINK_FAULT_KINDS];
};

void link_reports_init(struct link_reports *reports, struct mesh *mesh, struct control *control);

/* From any thread. Faults of a kind that come together go in one report. */
void link_reports_add(struct link_reports *reports, const struct error *fault);

/* Forgets the epoch's faults, and frees what they took. */
void link_reports_clear(struct link_reports *reports);

/* Tries the port of a server that stands by, and answers. The end of the epoch cancels it. */
enum status link_reports_try(struct link_reports *reports, uint32_t number,
                             const struct node *server, double patience, struct error *error);
