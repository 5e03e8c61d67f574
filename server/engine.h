/* The summing engine: one lane's server. When every member's copy of a chunk has arrived, it
 * combines them in rank order and sends the result back. It keeps nothing else, so its memory
 * follows the window. Server daemons and workers both run it, on the lane's loop. */
#pragma once

#include "common/net/mesh.h"

struct engine;

struct engine_params {
    struct loop *loop;
    struct conn **members; /* borrowed */
    uint32_t member_count;
    uint32_t epoch;
    uint64_t ring_bytes;
    uint64_t chunk_bytes;
    struct fault_sink faults;
    struct fabric *fabric; /* results are registered with it */
};

/* Becomes the reader of the members' connections. */
enum status engine_create(const struct engine_params *params, struct engine **created,
                          struct error *error);
void engine_destroy(struct engine *engine);

/* An engine for each lane that a node serves. */
struct engines {
    struct engine **items;
    uint32_t count;
};

/* On failure too, the caller detaches them, once the mesh has stopped. */
enum status engines_attach(struct engines *engines, const struct mesh *mesh, struct error *error);
void engines_detach(struct engines *engines);
