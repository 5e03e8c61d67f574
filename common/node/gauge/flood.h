/* A worker's part in measuring another node's link: it keeps that busy with frames, which the node
 * echoes. It sends them from the threads and NICs that its lanes use, and only as many as keep a
 * short queue on the way. Calls come from the mesh's loop 0. */
#pragma once

#include "common/net/mesh.h"

/* Set the first, and zero the rest. */
struct floods {
    struct mesh *mesh;
    struct flow *flows;
};

/* `round_trip` is the job's longest. Trouble with a connection is a link fault only in an epoch
 * that measures. */
enum status floods_start(struct floods *floods, uint32_t number, const struct node *target,
                         double round_trip, struct error *error);
void floods_stop(struct floods *floods, uint32_t number);
void floods_stop_all(struct floods *floods);
