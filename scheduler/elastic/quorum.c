#include "scheduler/elastic/quorum.h"

void quorum_take(struct quorum *quorum, const struct membership *membership)
{
    quorum->count = membership->machine_count;
    for (uint32_t i = 0; i < quorum->count; i++)
        quorum->ids[i] = membership->nodes[i * membership->local_size]->join->node->id;
}

void quorum_remove(struct quorum *quorum, uint64_t id)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < quorum->count; i++) {
        if (quorum->ids[i] != id)
            quorum->ids[kept++] = quorum->ids[i];
    }
    quorum->count = kept;
}

uint32_t quorum_count_in(const struct quorum *quorum, struct peer *const *workers,
                         uint32_t machine_count, uint32_t local_size)
{
    uint32_t found = 0;
    for (uint32_t machine = 0; machine < machine_count; machine++) {
        for (uint32_t i = 0; i < quorum->count; i++)
            found += quorum->ids[i] == workers[machine * local_size]->join->node->id;
    }
    return found;
}
