/* All that a worker runs on its mesh: its lanes, which outlast epochs, and each epoch's embedded
 * engines. No loop but the caller's may be running. */
#pragma once

#include "common/settings/settings.h"
#include "server/engine.h"
#include "worker/lib/lane/lane.h"

/* A lane is NULL where the process has none. */
struct lanes {
    struct lane *data[MAX_LANES][ORDER_COUNT]; /* by lane */
    struct lane *vote;
    struct engines engines;
};

/* On failure too, the caller closes them. */
enum status lanes_open(struct lanes *lanes, const struct mesh *mesh, struct error *error);
void lanes_close(struct lanes *lanes);

/* After mesh_connect(), and before mesh_disconnect(). */
enum status lanes_connect(struct lanes *lanes, const struct mesh *mesh, struct error *error);
void lanes_disconnect(struct lanes *lanes);
