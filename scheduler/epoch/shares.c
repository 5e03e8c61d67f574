#include "scheduler/epoch/shares.h"

#include <stdlib.h>
#include <string.h>

/* The weight of one part: up to ten servers on a link split it exactly. */
enum {
    PART = 5040
};

static uint32_t count_on_link(const char *const *links, uint32_t count, const char *link)
{
    uint32_t found = 0;
    for (uint32_t i = 0; i < count; i++)
        found += strcmp(links[i], link) == 0;
    return found;
}

void shares_for_links(uint32_t machine_count, uint32_t server_count, const char *const *links,
                      uint64_t *weights)
{
    const char *const *servers = links + machine_count;
    uint64_t *server_weights = weights + machine_count;
    if (machine_count == 1) {
        weights[0] = 0;
        for (uint32_t i = 0; i < server_count; i++)
            server_weights[i] = PART;
        return;
    }

    uint64_t spare_links = 0;
    for (uint32_t i = 0; i < server_count; i++)
        spare_links += count_on_link(links, machine_count, servers[i]) != 1 &&
                       count_on_link(servers, i, servers[i]) == 0;
    uint64_t spare_weight = 2 * (uint64_t)(machine_count - 1) * PART;
    uint64_t machine_weight = (machine_count - min_u64(spare_links, machine_count)) * PART;

    for (uint32_t i = 0; i < machine_count; i++) {
        bool has_server = count_on_link(links, machine_count, links[i]) == 1 &&
                          count_on_link(servers, server_count, links[i]) > 0;
        weights[i] = has_server ? 0 : machine_weight;
    }
    for (uint32_t i = 0; i < server_count; i++) {
        bool colocated = count_on_link(links, machine_count, servers[i]) == 1;
        uint64_t sharers = max_u64(count_on_link(servers, server_count, servers[i]), 1);
        server_weights[i] = (colocated ? machine_weight : spare_weight) / sharers;
    }
}

enum status shares_assign(const struct membership *membership, uint64_t *weights,
                          struct error *error)
{
    uint32_t machine_count = membership->machine_count;
    const char **links = calloc(machine_count + membership->server_count, sizeof *links);
    if (!links)
        return FAIL_MEMORY(error, "the shares");
    struct peer *const *servers = membership->nodes + machine_count * membership->local_size;
    for (uint32_t i = 0; i < machine_count; i++)
        links[i] = membership->nodes[i * membership->local_size]->join->link;
    for (uint32_t i = 0; i < membership->server_count; i++)
        links[machine_count + i] = servers[i]->join->link;
    shares_for_links(machine_count, membership->server_count, links, weights);
    free(links);
    /* A lone machine that has lost its last server keeps its lanes, and serves them itself. */
    if (machine_count == 1 && membership->server_count == 0 && membership->servers_ever > 0)
        weights[0] = PART;
    return STATUS_OK;
}
