#include "worker/lib/lane/balancer.h"

#include <stdlib.h>

enum {
    SHORTEST_STRIDE = 1 << 12
};

static uint64_t weight_in(const struct roster *roster, uint32_t reducer, enum pool pool)
{
    const struct reducer *each = &roster->reducers[reducer];
    if (pool == POOL_SHARES)
        return each->weight;
    return (reducer < roster->machine_count) == (pool <= POOL_RELAYS)
               ? roster->nodes[each->node].rate
               : 0;
}

static void fill_pool(struct server *servers, const struct roster *roster, enum pool pool)
{
    uint64_t heaviest = 0;
    for (uint32_t i = 0; i < roster->reducer_count; i++)
        heaviest = max_u64(heaviest, weight_in(roster, i, pool));
    for (uint32_t i = 0; i < roster->reducer_count; i++) {
        uint64_t weight = weight_in(roster, i, pool);
        if (weight > 0)
            servers[i].strides[pool] = min_u64(heaviest * SHORTEST_STRIDE / weight, UINT32_MAX);
    }
}

enum status balancer_open(struct balancer *balancer, const struct roster *roster, uint32_t lane,
                          struct conn **to_servers, uint32_t turn, struct error *error)
{
    struct server *servers = calloc(roster->reducer_count, sizeof *servers);
    if (!servers)
        return FAIL_MEMORY(error, "a lane");
    for (uint32_t i = 0; i < roster->reducer_count; i++) {
        const struct node *node = &roster->nodes[roster->reducers[i].node];
        servers[i] = (struct server){
            .conn = to_servers[i],
            .chunk_bytes = lane == roster_vote_lane(roster) ? roster_lane_chunk(roster, lane)
                                                            : node->chunk_bytes,
            .ring_bytes = roster_ring_bytes(roster, lane, i),
        };
    }
    for (int pool = 0; pool < POOL_COUNT; pool++)
        fill_pool(servers, roster, pool);
    uint32_t lead = roster_lead(roster, turn);
    *balancer = (struct balancer){servers, roster->reducer_count, turn % roster->reducer_count,
                                  &servers[lead], roster->paired};
    return STATUS_OK;
}

void balancer_close(struct balancer *balancer)
{
    free(balancer->servers);
    *balancer = (struct balancer){0};
}

/* None for DEAL_DIRECT. */
static const enum pool pools[] = {
    [DEAL_SHARES] = POOL_SHARES,
    [DEAL_OPENING] = POOL_LEADS,
    [DEAL_LEAD] = POOL_LEADS,
    [DEAL_RELAY] = POOL_RELAYS,
    [DEAL_PAIRED_GATHER] = POOL_PAIRED_GATHER,
    [DEAL_PAIRED_SUM] = POOL_PAIRED_SUM,
};

static int64_t turn_after(const struct server *one, const struct server *other, enum pool pool)
{
    return (int64_t)(one->turns[pool] - other->turns[pool]);
}

/* NULL if the pool has none that will do. */
static struct server *next_in_turn(const struct balancer *balancer, struct deal deal)
{
    enum pool pool = pools[deal.kind];
    const struct server *root = deal.kind == DEAL_RELAY ? &balancer->servers[deal.reducer] : NULL;
    struct server *next = NULL, *each = &balancer->servers[balancer->first];
    for (uint32_t i = 0; i < balancer->count; i++) {
        if (each->strides[pool] && (!next || turn_after(each, next, pool) < 0) && each != root)
            next = each;
        if (++each == balancer->servers + balancer->count)
            each = balancer->servers;
    }
    return next;
}

struct server *balancer_pick(const struct balancer *balancer, struct deal deal)
{
    struct server *named = &balancer->servers[deal.reducer % balancer->count], *next = NULL;
    if (deal.kind == DEAL_LEAD)
        return balancer->lead;
    if (deal.kind == DEAL_SHARES || deal.kind == DEAL_OPENING || deal.kind == DEAL_RELAY ||
        (deal.kind != DEAL_DIRECT && named->owed_to_spares[deal.kind - DEAL_PAIRED_GATHER] > 0))
        next = next_in_turn(balancer, deal);
    return next ? next : named;
}

static void charge_paired(struct balancer *balancer, struct deal deal, const struct server *server,
                          uint64_t span)
{
    struct server *owner = &balancer->servers[deal.reducer];
    uint64_t part =
        deal.kind == DEAL_PAIRED_SUM ? balancer->paired.summed : balancer->paired.gathered;
    owner->owed_to_spares[deal.kind - DEAL_PAIRED_GATHER] +=
        (int64_t)span * ((int64_t)part - (server == owner ? 0 : PAIRED_WHOLE));
}

/* A root loses its turn, or it would later get them all at once. */
void balancer_charge(struct balancer *balancer, struct deal deal, struct server *server,
                     uint64_t span)
{
    enum pool pool = pools[deal.kind];
    server->sent_bytes += span;
    if (deal.kind == DEAL_OPENING)
        balancer->lead = server;
    if (deal.kind >= DEAL_PAIRED_GATHER)
        charge_paired(balancer, deal, server, span);
    if (deal.kind == DEAL_DIRECT || !server->strides[pool])
        return;
    if (deal.kind == DEAL_RELAY && turn_after(&balancer->servers[deal.reducer], server, pool) < 0)
        balancer->servers[deal.reducer].turns[pool] = server->turns[pool];
    server->turns[pool] += span * server->strides[pool];
}
