/* Deals a lane's chunks to its servers: a weighted round robin over bytes. The next server depends
 * only on the chunks before it, so members that disagree about an operation still send its first
 * chunk to the same place. */
#pragma once

#include "common/control/roster.h"
#include "common/net/conn.h"

/* A server, as one lane sees it for one epoch. */
struct server {
    struct conn *conn;
    int64_t weight;
    int64_t owed; /* bytes of its share that it has not been dealt, times the total weight */
    uint64_t ring_bytes;
    uint64_t sent_bytes; /* these two count spans */
    uint64_t answered_bytes;
};

struct balancer {
    struct server *servers;
    uint32_t count;
    int64_t total_weight;
    struct server *next;
};

enum status balancer_open(struct balancer *balancer, const struct roster *roster, uint32_t lane,
                          struct conn **to_servers, uint32_t turn, struct error *error);

/* Harmless on a zeroed balancer. */
void balancer_close(struct balancer *balancer);

static inline bool balancer_has_room(const struct balancer *balancer, uint64_t span)
{
    const struct server *server = balancer->next;
    return server->sent_bytes + span - server->answered_bytes <= server->ring_bytes;
}

/* A chunk has gone to the next server. */
void balancer_charge(struct balancer *balancer, uint64_t span);

void balancer_pin(struct balancer *balancer, const struct conn *conn);
