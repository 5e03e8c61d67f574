#include "worker/lib/lane/balancer.h"

#include <stdlib.h>

enum status balancer_open(struct balancer *balancer, const struct roster *roster, uint32_t lane,
                          struct conn **to_servers, uint32_t turn, struct error *error)
{
    struct server *servers = calloc(roster->reducer_count, sizeof *servers);
    if (!servers)
        return FAIL_MEMORY(error, "a lane");

    /* Each lane starts its round at another server, so that lanes do not all load the same one. */
    for (uint32_t i = 0; i < roster->reducer_count; i++) {
        uint32_t reducer = (i + turn) % roster->reducer_count;
        servers[i] = (struct server){
            .conn = to_servers[reducer],
            .weight = (int64_t)roster->reducers[reducer].weight,
            .ring_bytes = roster_ring_bytes(roster, lane, reducer),
        };
    }
    *balancer =
        (struct balancer){servers, roster->reducer_count, (int64_t)roster->total_weight, servers};
    return STATUS_OK;
}

void balancer_close(struct balancer *balancer)
{
    free(balancer->servers);
    *balancer = (struct balancer){0};
}

void balancer_charge(struct balancer *balancer, uint64_t span)
{
    struct server *most_owed = balancer->next;
    most_owed->sent_bytes += span;
    most_owed->owed -= (int64_t)span * balancer->total_weight;
    for (uint32_t i = 0; i < balancer->count; i++)
        balancer->servers[i].owed += (int64_t)span * balancer->servers[i].weight;
    for (uint32_t i = 0; i < balancer->count; i++) {
        if (balancer->servers[i].owed > most_owed->owed)
            most_owed = &balancer->servers[i];
    }
    balancer->next = most_owed;
}

void balancer_pin(struct balancer *balancer, const struct conn *conn)
{
    for (struct server *each = balancer->servers; each < balancer->servers + balancer->count;
         each++) {
        each->weight = each->conn == conn ? balancer->total_weight : 0;
        each->owed = 0;
        if (each->conn == conn)
            balancer->next = each;
    }
}
