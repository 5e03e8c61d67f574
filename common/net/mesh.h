/* A node's data plane for one epoch: its loops, and its connections for every lane that it is a
 * member or a server of. Attach lanes and engines to the connections, then start it. The mesh
 * borrows the roster. */
#pragma once

#include "common/net/transport/handshake.h"
#include "common/net/wiring.h"

struct mesh_lane {
    struct loop *loop;
    struct conn **to_servers; /* one for each summer, if this node is a member */
    struct conn **to_members; /* one for each machine, if this node serves the lane */
    uint32_t summer;          /* which summer this node is, if it serves the lane */
};

struct mesh {
    const struct roster *roster;
    struct fault_sink faults;
    struct fabric *fabric; /* borrowed; NULL without RDMA */
    uint32_t loop_count;
    struct loop **loops;
    struct mesh_lane *lanes; /* roster_lane_count() of them */

    /* For the connections that do not stay with TCP. After a failure they keep their sockets, or
     * the peers would report a closed connection before this node has reported the cause. */
    struct handshake *handshakes;
    size_t handshake_count;
};

/* Connects to every peer. On failure too, the caller closes `mesh`. */
enum status mesh_open(struct mesh *mesh, const struct wiring_params *wiring, uint32_t loop_count,
                      struct fault_sink faults, struct error *error);

enum status mesh_start(struct mesh *mesh, struct error *error);

/* After this no callback runs. Called from a loop, it must be from loop 0. The sockets stay open,
 * so that peers do not mistake this node for the one that failed. */
void mesh_stop(struct mesh *mesh);

/* Harmless on a zeroed mesh. */
void mesh_close(struct mesh *mesh);
