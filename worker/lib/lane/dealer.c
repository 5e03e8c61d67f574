#include "worker/lib/lane/dealer.h"

#include <stdlib.h>

enum status dealer_open(struct dealer *dealer, const struct mesh *mesh, uint32_t lane,
                        struct error *error)
{
    const struct roster *roster = mesh->roster;
    struct server *servers = calloc(roster->summer_count, sizeof *servers);
    if (!servers)
        return FAIL_MEMORY(error, "a lane");

    /* Each lane starts its round at another server, so that lanes do not all load the same one. */
    for (uint32_t i = 0; i < roster->summer_count; i++) {
        uint32_t summer = (i + roster_lane_thread(roster, lane)) % roster->summer_count;
        servers[i] = (struct server){
            .conn = mesh->lanes[lane].to_servers[summer],
            .weight = (int64_t)roster->summers[summer].weight,
            .ring_bytes = roster_ring_bytes(roster, lane, summer),
        };
    }
    *dealer =
        (struct dealer){servers, roster->summer_count, (int64_t)roster->total_weight, servers};
    return STATUS_OK;
}

void dealer_close(struct dealer *dealer)
{
    free(dealer->servers);
    *dealer = (struct dealer){0};
}

void dealer_charge(struct dealer *dealer, uint64_t span)
{
    struct server *most_owed = dealer->next;
    most_owed->sent_bytes += span;
    most_owed->owed -= (int64_t)span * dealer->total_weight;
    for (uint32_t i = 0; i < dealer->count; i++)
        dealer->servers[i].owed += (int64_t)span * dealer->servers[i].weight;
    for (uint32_t i = 0; i < dealer->count; i++) {
        if (dealer->servers[i].owed > most_owed->owed)
            most_owed = &dealer->servers[i];
    }
    dealer->next = most_owed;
}

void dealer_pin(struct dealer *dealer, const struct conn *conn)
{
    for (struct server *each = dealer->servers; each < dealer->servers + dealer->count; each++) {
        each->weight = each->conn == conn ? dealer->total_weight : 0;
        each->owed = 0;
        if (each->conn == conn)
            dealer->next = each;
    }
}
