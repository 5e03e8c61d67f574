/* The machines of the last generation that was agreed, less those that are known to be gone for
 * good. Only a side of a split that has most of them goes on, so there are never two jobs. */
#pragma once

#include "scheduler/membership.h"

struct quorum {
    uint32_t count;
    uint64_t ids[MAX_MACHINES]; /* of each one's local rank 0, in the order of the ranks */
};

void quorum_take(struct quorum *quorum, const struct membership *membership);
void quorum_remove(struct quorum *quorum, uint64_t id);

/* How many of its machines are among these. */
uint32_t quorum_count_in(const struct quorum *quorum, struct peer *const *workers,
                         uint32_t machine_count, uint32_t local_size);
