/* The memory that running collectives use, so that a later one on the same memory can wait for its
 * turn, as it would on NCCL's stream. The caller serialises calls. */
#pragma once

#include <stdint.h>

#include "common/base/status.h"

struct span {
    uintptr_t start, end; /* both 0 if there is no buffer */
};

/* One operation's buffers. The spans do not overlap, and a lone one comes first. */
struct claim {
    struct span spans[2];
    unsigned held; /* how many of them are in `claims` */
};

/* Starts zeroed, and is empty again once every claim has been dropped. */
struct claims {
    void *spans; /* a tsearch() tree, in which none overlap */
};

/* For buffers that are apart, or of which one holds the other. Either may be NULL. */
struct claim claim_of(const void *input, uint64_t input_bytes, const void *output,
                      uint64_t output_bytes);

/* STATUS_PENDING while some of the memory is another's; the call is then repeated. */
enum status claims_take(struct claims *claims, struct claim *claim, struct error *error);
void claims_drop(struct claims *claims, struct claim *claim);
