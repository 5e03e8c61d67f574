/* What goes into an operation and what must come out, worked out without the library. */
#pragma once

#include "worker/lib/operation.h"

struct problem {
    struct operation operation; /* without buffers; of f32 or u8, and a sum if it reduces */
    uint32_t number, ranks;
    bool in_place;
    bool is_uneven;            /* an all-to-all whose blocks have up to `count` elements */
    uint32_t sender, receiver; /* of a send */
    void *zeros;               /* if not NULL, every rank's buffer, and nothing is checked */
    char *first_result;        /* under a lossy format; the other ranks must have the same bits */
};

/* The operation with new buffers for this rank. */
struct operation oracle_pose(const struct problem *problem, uint32_t rank);

/* Fails if the output is wrong. */
void oracle_check(struct problem *problem, uint32_t rank, const struct operation *posed);

/* Spoils the buffers, as a caller that reuses them would, and frees them. */
void oracle_discard(const struct problem *problem, const struct operation *posed);
