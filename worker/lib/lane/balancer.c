#include "worker/lib/lane/balancer.h"

#include <stdlib.h>

enum {
    SHORTEST_STRIDE = 1 << 12
};

static uint64_t weight_in(const struct roster *roster, uint32_t reducer, enum pool pool)
{
    const struct reducer *each = &roster->reducers[reducer];
    uint64_t rate = roster->nodes[each->node].rate;
    bool is_machine = reducer < roster->machine_count;
    if (pool == POOL_SPARES && roster->spare_weight > 0)
        return !is_machine && rate > 0 ? each->weight : 0;
    if (pool <= POOL_SPARES)
        return each->weight;
    return is_machine == (pool <= POOL_RELAYS) ? rate : 0;
}

/* An operation's last round is seldom whole. A machine's lanes start evenly spread over the shares,
 * so that their last rounds fall to different servers. */
static uint32_t first_of_shares(const struct roster *roster, uint32_t turn)
{
    uint64_t lanes = roster->local_size * roster->geometry.lanes_per_order;
    uint64_t skipped = roster->total_weight / lanes * (turn % lanes);
    uint32_t first = 0;
    while (first + 1 < roster->reducer_count && skipped >= roster->reducers[first].weight)
        skipped -= roster->reducers[first++].weight;
    return first + (uint32_t)(turn / lanes);
}

/* All turns are equal at first, so servers in the order of a round form a heap. */
static void fill_pool(struct balancer *balancer, const struct roster *roster, enum pool pool)
{
    struct heap *heap = &balancer->heaps[pool];
    uint64_t heaviest = 0;
    for (uint32_t i = 0; i < roster->reducer_count; i++)
        heaviest = max_u64(heaviest, weight_in(roster, i, pool));
    for (uint32_t turn = 0; turn < roster->reducer_count; turn++) {
        uint32_t i = (heap->first + turn) % roster->reducer_count;
        struct server *server = &balancer->servers[i];
        uint64_t weight = weight_in(roster, i, pool);
        if (weight == 0)
            continue;
        server->strides[pool] = min_u64(heaviest * SHORTEST_STRIDE / weight, UINT32_MAX);
        server->places[pool] = heap->count;
        heap->items[heap->count++] = server;
    }
}

enum status balancer_open(struct balancer *balancer, const struct roster *roster, uint32_t lane,
                          struct conn **to_servers, uint32_t turn, struct error *error)
{
    struct server *servers = calloc(roster->reducer_count, sizeof *servers);
    struct server **items = calloc((size_t)POOL_COUNT * roster->reducer_count, sizeof *items);
    if (!servers || !items) {
        free(servers);
        free(items);
        return FAIL_MEMORY(error, "a lane");
    }
    for (uint32_t i = 0; i < roster->reducer_count; i++) {
        const struct node *node = &roster->nodes[roster->reducers[i].node];
        servers[i] = (struct server){
            .conn = to_servers[i],
            .chunk_bytes = lane == roster_vote_lane(roster) ? roster_lane_chunk(roster, lane)
                                                            : node->chunk_bytes,
            .ring_bytes = roster_ring_bytes(roster, lane, i),
        };
    }
    *balancer = (struct balancer){servers, roster->reducer_count,
                                  &servers[roster_lead(roster, turn)], .paired = roster->paired};
    for (int pool = 0; pool < POOL_COUNT; pool++) {
        balancer->heaps[pool].items = items + (size_t)pool * roster->reducer_count;
        balancer->heaps[pool].first =
            (pool == POOL_SHARES ? first_of_shares(roster, turn) : turn) % roster->reducer_count;
        fill_pool(balancer, roster, pool);
    }
    return STATUS_OK;
}

void balancer_close(struct balancer *balancer)
{
    free(balancer->servers);
    free(balancer->heaps[0].items);
    *balancer = (struct balancer){0};
}

/* None for DEAL_DIRECT. */
static const enum pool pools[] = {
    [DEAL_SHARES] = POOL_SHARES,         [DEAL_SPARES] = POOL_SPARES,
    [DEAL_OPENING] = POOL_LEADS,         [DEAL_LEAD] = POOL_LEADS,
    [DEAL_RELAY] = POOL_RELAYS,          [DEAL_PAIRED_GATHER] = POOL_PAIRED_GATHER,
    [DEAL_PAIRED_SUM] = POOL_PAIRED_SUM,
};

static int64_t turn_after(const struct server *one, const struct server *other, enum pool pool)
{
    return (int64_t)(one->turns[pool] - other->turns[pool]);
}

/* Of two that are due together, the one that is earlier in a round. */
static bool goes_before(const struct balancer *balancer, const struct server *one,
                        const struct server *other, enum pool pool)
{
    const struct server *first = &balancer->servers[balancer->heaps[pool].first];
    if (turn_after(one, other, pool) != 0)
        return turn_after(one, other, pool) < 0;
    return (one < first) == (other < first) ? one < other : other < first;
}

/* The earlier of the two below a place in the heap, or NULL. */
static struct server *next_below(const struct balancer *balancer, enum pool pool, uint32_t place)
{
    const struct heap *heap = &balancer->heaps[pool];
    uint32_t left = 2 * place + 1, right = left + 1;
    if (right < heap->count && goes_before(balancer, heap->items[right], heap->items[left], pool))
        return heap->items[right];
    return left < heap->count ? heap->items[left] : NULL;
}

static void put_off(struct balancer *balancer, struct server *server, enum pool pool, uint64_t turn)
{
    struct server **items = balancer->heaps[pool].items;
    server->turns[pool] = turn;
    for (struct server *next; (next = next_below(balancer, pool, server->places[pool])) &&
                              goes_before(balancer, next, server, pool);) {
        uint32_t place = next->places[pool];
        items[next->places[pool] = server->places[pool]] = next;
        items[server->places[pool] = place] = server;
    }
}

/* NULL if the pool has none that will do. */
static struct server *next_in_turn(const struct balancer *balancer, struct deal deal)
{
    const struct heap *heap = &balancer->heaps[pools[deal.kind]];
    struct server *top = heap->count > 0 ? heap->items[0] : NULL;
    bool is_root = deal.kind == DEAL_RELAY && top == &balancer->servers[deal.reducer];
    return is_root ? next_below(balancer, POOL_RELAYS, 0) : top;
}

struct server *balancer_pick(const struct balancer *balancer, struct deal deal)
{
    struct server *named = &balancer->servers[deal.reducer % balancer->count], *next = NULL;
    if (deal.kind == DEAL_LEAD)
        return balancer->lead;
    if (deal.kind <= DEAL_OPENING || deal.kind == DEAL_RELAY ||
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
    struct server *root = deal.kind == DEAL_RELAY ? &balancer->servers[deal.reducer] : NULL;
    if (root && root->strides[pool] && turn_after(root, server, pool) < 0)
        put_off(balancer, root, pool, server->turns[pool]);
    put_off(balancer, server, pool, server->turns[pool] + span * server->strides[pool]);
}
