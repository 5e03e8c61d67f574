/* A node's data plane: its loops, and for one epoch at a time its connections. Each of the job's
 * own lanes has connections of its own, and the lanes of groups share trunks. All are made when
 * first used, but an epoch starts with those for votes, and for lanes that were used before.
 *
 * Calls come from loop 0. The other loops run only while the mesh is connected. */
#pragma once

#include "common/base/fifo.h"
#include "common/net/connector.h"
#include "common/net/trunk.h"

enum {
    MAX_LOOPS = MAX_LOCAL_SIZE * MAX_LANES
};

struct mesh_lane {
    struct conn **to_servers; /* one for each reducer, if this node is a member */
    struct conn **to_members; /* one for each machine, if this node serves the lane */
    uint32_t reducer;         /* which reducer this node is, if it serves the lane */
};

/* Set the first five, and zero the rest. */
struct mesh {
    struct fault_sink faults;
    struct stream_acceptor streams;
    struct message_sink messages; /* zeroed in a server */
    struct task *connected; /* posted on loop 0 when an epoch's first connections have been made */
    struct route (*echo_route)(struct mesh *mesh, uint32_t thread); /* for a gauge that calls */

    uint32_t loop_count;
    struct loop *loops[MAX_LOOPS];
    struct traffic traffic[MAX_LOOPS];
    struct connector *connector; /* NULL in a job of one process */
    struct fabric *fabric;       /* NULL without RDMA */
    char *zeros;                 /* what gauges send; like a tensor, it needs no copy */

    const struct roster *roster; /* borrowed; NULL between epochs */
    double patience;
    size_t missing_count;
    double round_trip;       /* the longest of the epoch's first connections */
    struct mesh_lane *lanes; /* roster_lane_count() of them */
    struct fifo trunks;
    bool was_used[MAX_LOOPS * ORDER_COUNT]; /* by data lane, in any epoch */
};

/* Makes loops until there are `count`. On failure too, the caller closes the mesh. */
enum status mesh_add_loops(struct mesh *mesh, uint32_t count, struct error *error);

/* `params` lacks its loop and its way to admit. */
enum status mesh_listen(struct mesh *mesh, struct connector_params params, const char *address,
                        int *port, struct error *error);

/* Starts on an epoch's connections, and gives each dial `patience` seconds. On failure too, the
 * caller disconnects. */
enum status mesh_connect(struct mesh *mesh, const struct roster *roster, double patience,
                         struct error *error);

/* Starts the other loops. */
enum status mesh_resume(struct mesh *mesh, struct error *error);

/* Stops the other loops, and whatever devices do with payloads. */
void mesh_pause(struct mesh *mesh);

/* The mesh must be paused, and the streams that were opened here closed. */
void mesh_disconnect(struct mesh *mesh);

/* For a mesh that listens. It has no fabric after a failure. */
enum status mesh_open_fabric(struct mesh *mesh, const struct settings *settings,
                             const char *address, const char *label, struct error *error);

/* The mesh must be disconnected, and no other memory be registered. */
void mesh_close_fabric(struct mesh *mesh);

/* From any thread, once loop 0 has stopped and the mesh is disconnected. */
void mesh_close(struct mesh *mesh);

static inline struct loop *mesh_loop(const struct mesh *mesh, uint32_t thread)
{
    return mesh->loops[thread % mesh->loop_count];
}

/* A gauge's route with `peer`, for the caller to complete. Without a roster, it is on loop 0. */
struct route mesh_gauge_route(struct mesh *mesh, uint32_t thread, const struct node *peer);

/* For a connection on any of the loops. */
void mesh_lock(const struct mesh *mesh, struct loop *loop);
void mesh_unlock(const struct mesh *mesh, struct loop *loop);

/* Opens a stream on loop 0 to the node `server`. All members of a lane give the same `thread`,
 * which chooses the loop there. */
enum status mesh_open_stream(struct mesh *mesh, uint32_t server, uint32_t thread,
                             const struct stream_header *header, struct conn **opened,
                             struct error *error);

/* The trunk on loop 0 to a worker, which lasts for the epoch. NULL without memory. */
struct trunk *mesh_trunk_to_worker(struct mesh *mesh, uint32_t rank);
