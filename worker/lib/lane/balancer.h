/* Deals a lane's chunks to its servers: by shares, as a weighted round robin over bytes, or as a
 * collective's shape suggests. The server of an opening depends only on the chunks before it, so
 * members that disagree about an operation still send its first chunk to the same place. */
#pragma once

#include "common/control/roster.h"
#include "common/net/conn.h"
#include "worker/lib/lane/segment.h"

/* The round robins. */
enum pool {
    POOL_SHARES,
    POOL_SPARES,
    POOL_LEADS, /* these two of machines */
    POOL_RELAYS,
    POOL_PAIRED_GATHER, /* these two of spare servers */
    POOL_PAIRED_SUM,
    POOL_COUNT,
};

/* A server, as one lane sees it for one epoch. */
struct server {
    struct conn *conn;
    struct lane *lane; /* these two are the lane's to set */
    struct task reader;
    uint64_t chunk_bytes;

    /* Each byte puts its next turn off by its stride, which is 0 outside the pool. Times wrap. */
    uint64_t strides[POOL_COUNT], turns[POOL_COUNT];
    uint32_t places[POOL_COUNT]; /* in the pools' heaps */
    int64_t owed_to_spares[2];   /* of a machine's paired chunks: bytes times PAIRED_WHOLE */

    uint64_t ring_bytes;
    uint64_t sent_bytes; /* these two count spans */
    uint64_t answered_bytes;
    uint64_t round, round_bytes; /* the lane's last round that sent it any, and how many */
};

/* A pool's servers, as a binary heap with the next in turn on top. */
struct heap {
    struct server **items;
    uint32_t count;
    uint32_t first; /* where each round starts, so that lanes do not all load the same server */
};

struct balancer {
    struct server *servers; /* as the roster's reducers */
    uint32_t count;
    struct server *lead;
    struct paired_parts paired;
    struct heap heaps[POOL_COUNT];
};

enum status balancer_open(struct balancer *balancer, const struct roster *roster, uint32_t lane,
                          struct conn **to_servers, uint32_t turn, struct error *error);

/* Harmless on a zeroed balancer. */
void balancer_close(struct balancer *balancer);

/* The same until a chunk is charged. */
struct server *balancer_pick(const struct balancer *balancer, struct deal deal);

static inline bool server_has_room(const struct server *server, uint64_t span)
{
    return server->sent_bytes + span - server->answered_bytes <= server->ring_bytes;
}

/* A chunk has gone to the server that was picked for it. */
void balancer_charge(struct balancer *balancer, struct deal deal, struct server *server,
                     uint64_t span);
