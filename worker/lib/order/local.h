/* Joins the processes of one machine: a socket from each to local rank 0 for messages, and one
 * piece of memory that all of them map. Neither has a name in the file system, so a killed job
 * leaves nothing behind. After local_open(), it runs on the mesh's loop 0. */
#pragma once

#include "common/net/mesh.h"
#include "worker/lib/order/local_message.h"

struct local;

struct local_params {
    const struct mesh *mesh;
    size_t shared_bytes;
    double timeout;
    struct interrupt interrupt;
    struct local_sink arrivals; /* gets only well-formed messages */
};

/* Waits for all local ranks. On failure too, the caller closes `*created`. */
enum status local_open(const struct local_params *params, struct local **created,
                       struct error *error);
void local_close(struct local *local);

/* Zeroed at first. */
char *local_memory(const struct local *local);

/* From local rank 0 to all others; from any other to local rank 0. */
void local_send(struct local *local, const struct local_message *message);
