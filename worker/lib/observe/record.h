/* What a trace keeps of each operation and partition. Times are this rank's clock_now(). */
#pragma once

#include "worker/lib/order/local_message.h"

struct operation_times {
    double submitted;
    double ready;
    double started; /* its first partition */
    double finished;
};

struct partition_times {
    double started[PHASE_COUNT];
    double sent; /* within PHASE_COMBINE: the slice was handed to the lanes */
    double ended[PHASE_COUNT];
};

struct record {
    const char *name; /* the intake's; NULL for a collective */
    struct description description;
    uint64_t ordinal; /* the use of the name, or the number of the collective; both from 1 */
    uint64_t step;
    bool is_partition;
    union {
        struct operation_times operation;
        struct partition_times partition;
    };
};
