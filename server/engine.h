/* The summing engine: one lane's server. When every member's copy of a chunk has arrived, it
 * combines them in rank order and sends the result back. It keeps nothing else, so its memory
 * follows the window. Server daemons and workers both run it, on the lane's loop. */
#pragma once

#include "common/net/conn.h"

struct engine;
struct port;

struct engine_params {
    struct loop *loop;
    struct conn **members; /* borrowed; the engine becomes their reader */
    uint32_t member_count;
    uint32_t first_member; /* to be answered; servers differ in it, so that all links receive */
    uint32_t group;
    uint32_t epoch;
    uint64_t ring_bytes;
    uint64_t chunk_bytes;
    struct fault_sink faults;
    struct fabric *fabric;   /* results are registered with it */
    const struct port *port; /* if not NULL, results lie on its NUMA node */
};

enum status engine_create(const struct engine_params *params, struct engine **created,
                          struct error *error);

/* `engine` may be NULL. */
void engine_destroy(struct engine *engine);
