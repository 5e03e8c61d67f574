/* A rank's running totals, for `gradsum status`. The progress thread writes them, and any thread
 * may read. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "common/base/clock.h"
#include "proto/control.pb-c.h"

/* Zero it. */
struct counters {
    uint64_t open_count; /* operations that are ready and unfinished */

    /* The seconds for which there have been any. While there are, it is less the time at which the
     * latest wait began, and so negative: one load then tells a reader everything. */
    _Atomic double waited;
    _Atomic uint64_t finished;
    _Atomic uint64_t bytes;
};

/* With one writer, a sum needs no locked instruction. */
#define COUNTERS_ADD(total, amount)                                                            \
    atomic_store_explicit(total, atomic_load_explicit(total, memory_order_relaxed) + (amount), \
                          memory_order_relaxed)

static inline void counters_note_ready(struct counters *counters)
{
    if (counters->open_count++ == 0)
        COUNTERS_ADD(&counters->waited, -clock_now());
}

static inline void counters_note_partition(struct counters *counters, uint64_t bytes, bool is_last)
{
    COUNTERS_ADD(&counters->bytes, bytes);
    COUNTERS_ADD(&counters->finished, is_last);
    if (is_last && --counters->open_count == 0)
        COUNTERS_ADD(&counters->waited, clock_now());
}

static inline void counters_read(const struct counters *counters, Gs__Activity *activity)
{
    double waited = counters->waited;
    activity->clock = clock_now();
    activity->waited = waited < 0 ? waited + activity->clock : waited;
    activity->finished = counters->finished;
    activity->bytes = counters->bytes;
}
