/* The buffers of an iteration's collectives: where they lie, what goes in and what must come out.
 */
#pragma once

#include "worker/apps/bench/bench.h"

struct operands {
    const struct request *request;
    const struct comm *comm;
    struct op_call calls[OP_MOST_TOGETHER];
    uint64_t whole_bytes;  /* of a call's larger buffer */
    uint64_t memory_bytes; /* that all buffers take */
};

/* Places the buffers for a whole tensor of at most `bytes`, one after another. `memory` is NULL if
 * only their sizes are wanted. */
struct operands operands_lay_out(const struct request *request, const struct comm *comm,
                                 uint64_t bytes, void *memory);

/* These are for host memory. The second logs the first wrong element that it finds. */
void operands_fill(const struct operands *operands, int64_t round);
bool operands_check(const struct operands *operands, int64_t round);
