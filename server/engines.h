/* A node's engines for one epoch: one for each of the job's lanes that it serves, and one for each
 * lane of a group whose members have all opened their streams. */
#pragma once

#include <pthread.h>

#include "common/net/mesh.h"

struct engines {
    const struct mesh *mesh;
    struct engine **of_job; /* by lane; NULL where this node does not serve it */
    uint32_t lane_count;

    pthread_mutex_t mutex; /* guards the tree. Each lane in it belongs to one loop. */
    void *of_groups;
};

/* The result is for the mesh. */
struct stream_acceptor engines_init(struct engines *engines, const struct mesh *mesh);

/* No other loop may be running. On failure too, the caller detaches them. */
enum status engines_attach(struct engines *engines, struct error *error);
void engines_detach(struct engines *engines);
