/* All that a worker runs on one epoch's mesh: its lanes and its embedded engines. */
#pragma once

#include "common/base/settings.h"
#include "server/engine.h"
#include "worker/lib/lane/lane.h"

/* A lane is NULL where the process has none. */
struct lanes {
    struct lane *data[MAX_LANES][ORDER_COUNT]; /* by stripe */
    struct lane *vote;
    struct engines engines;
};

/* On failure too, the caller detaches them, once the mesh has stopped. */
enum status lanes_attach(struct lanes *lanes, const struct mesh *mesh, struct error *error);
void lanes_detach(struct lanes *lanes);
