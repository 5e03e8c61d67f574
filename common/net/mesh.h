/* A node's data plane: its loops, and for one epoch at a time its connections for every lane that
 * it is a member or a server of. Connect it, attach lanes and engines, then start it. The mesh
 * borrows each roster. While it runs, calls from a loop must come from a task of loop 0. */
#pragma once

#include "common/net/transport/handshake.h"
#include "common/net/wiring.h"

struct mesh_lane {
    struct conn **to_servers; /* one for each reducer, if this node is a member */
    struct conn **to_members; /* one for each machine, if this node serves the lane */
    uint32_t reducer;         /* which reducer this node is, if it serves the lane */
};

struct mesh {
    const struct roster *roster;
    struct fault_sink faults;
    struct fabric *fabric; /* borrowed; NULL without RDMA */
    uint32_t loop_count;
    struct loop **loops;

    struct mesh_lane *lanes; /* roster_lane_count() of them; NULL unless it is connected */

    /* Sockets that are not yet connections. After a failure they stay open, or the peers would
     * report a closed connection before this node has reported the cause. */
    struct wire *wires;
    size_t wire_count;
    struct handshake *handshakes;
    size_t handshake_count;
};

/* Set only the roster, faults and fabric first. On failure too, the caller closes the mesh. */
enum status mesh_open(struct mesh *mesh, uint32_t loop_count, struct error *error);

/* Harmless on a zeroed mesh. */
void mesh_close(struct mesh *mesh);

static inline struct loop *mesh_loop(const struct mesh *mesh, uint32_t lane)
{
    return mesh->loops[roster_lane_thread(mesh->roster, lane) % mesh->loop_count];
}

/* Connects to every peer in the mesh's roster. On failure too, the caller disconnects. */
enum status mesh_connect(struct mesh *mesh, const struct wiring_params *wiring,
                         struct error *error);

/* The mesh must be paused or stopped. */
void mesh_disconnect(struct mesh *mesh);

enum status mesh_start(struct mesh *mesh, struct error *error);

/* Stops every loop but loop 0, and whatever devices do with payloads. */
void mesh_pause(struct mesh *mesh);

/* After this no callback runs. The sockets stay open, so that peers do not mistake this node for
 * the one that failed. */
void mesh_stop(struct mesh *mesh);
