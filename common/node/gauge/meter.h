/* A node's part in measuring its own link. It echoes the workers' floods, and watches how fast
 * bytes arrive meanwhile, the job's among them. Calls come from the mesh's loop 0. */
#pragma once

#include "common/net/mesh.h"
#include "common/node/control.h"

struct sample {
    double time, bytes; /* since the flood began */
};

/* The sums for a least-squares line through some samples. */
struct fit {
    struct sample first;
    double count, times, bytes, squares, products;
};

/* Of the gauge that is under way. */
struct timing {
    uint32_t number, sharers;
    double round_trip; /* the job's longest, or the first flood's if that is less */
    double draining_seconds;
    bool is_flooded;
    double began;
    uint64_t received; /* by then */
    struct fit block, whole;
    double last_rate; /* of the block before */
    uint32_t block_count;
};

struct link_meter {
    struct mesh *mesh;
    struct control *control;
    struct echo *echoes;
    struct task sweep;
    struct timer timer;
    struct timing timing;

    /* The least and the most of the floods', in microseconds; 0 before they have begun. */
    _Atomic uint32_t round_trip, longest_round_trip;
};

void link_meter_init(struct link_meter *meter, struct mesh *mesh, struct control *control);

/* For a flood that calls. */
struct route link_meter_route(struct link_meter *meter, uint32_t thread);

/* Sends the scheduler a reading once it has one, unless it is stopped first. */
void link_meter_start(struct link_meter *meter, uint32_t number, uint32_t sharers,
                      double round_trip);
void link_meter_stop(struct link_meter *meter, uint32_t number);

/* Also ends the echoes. Harmless on a zeroed meter. */
void link_meter_clear(struct link_meter *meter);
