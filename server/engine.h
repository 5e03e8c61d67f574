/* The summing engine: one lane's server. When every member's copy of a chunk has arrived, it
 * combines them in rank order and sends the result back. It keeps nothing else, so its memory
 * follows the window. Server daemons and workers both run it, on the lane's loop. */
#pragma once

#include "common/net/mesh.h"

struct engine;

/* An engine for each lane that a node serves. Each is the reader of its members' connections. */
struct engines {
    struct engine **items;
    uint32_t count;
};

/* On failure too, the caller detaches them, once the mesh has stopped. */
enum status engines_attach(struct engines *engines, const struct mesh *mesh, struct error *error);
void engines_detach(struct engines *engines);
