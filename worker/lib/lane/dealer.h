/* Deals a lane's chunks to its servers: a weighted round robin over bytes. The next server depends
 * only on the chunks before it, so members that disagree about an operation still send its first
 * chunk to the same place. */
#pragma once

#include "common/net/mesh.h"

/* A server, as one lane sees it for one epoch. */
struct server {
    struct conn *conn;
    int64_t weight;
    int64_t owed; /* bytes of its share that it has not been dealt, times the total weight */
    uint64_t ring_bytes;
    uint64_t sent_bytes; /* these two count spans */
    uint64_t answered_bytes;
};

struct dealer {
    struct server *servers;
    uint32_t count;
    int64_t total_weight;
    struct server *next;
};

enum status dealer_open(struct dealer *dealer, const struct mesh *mesh, uint32_t lane,
                        struct error *error);

/* Harmless on a zeroed dealer. */
void dealer_close(struct dealer *dealer);

static inline bool dealer_has_room(const struct dealer *dealer, uint64_t span)
{
    const struct server *server = dealer->next;
    return server->sent_bytes + span - server->answered_bytes <= server->ring_bytes;
}

/* A chunk has gone to the next server. */
void dealer_charge(struct dealer *dealer, uint64_t span);

void dealer_pin(struct dealer *dealer, const struct conn *conn);
