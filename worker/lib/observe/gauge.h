/* A rank's running totals, for `gradsum status`. The progress thread writes them, and any thread
 * may read. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "common/base/clock.h"
#include "proto/control.pb-c.h"

/* Zero it. */
struct gauge {
    uint64_t open_count; /* operations that are ready and unfinished */

    /* The seconds for which there have been any. While there are, it is less the time at which the
     * latest wait began, and so negative: one load then tells a reader everything. */
    _Atomic double waited;
    _Atomic uint64_t finished;
    _Atomic uint64_t bytes;
};

/* With one writer, a sum needs no locked instruction. */
#define GAUGE_ADD(total, amount)                                                               \
    atomic_store_explicit(total, atomic_load_explicit(total, memory_order_relaxed) + (amount), \
                          memory_order_relaxed)

static inline void gauge_note_ready(struct gauge *gauge)
{
    if (gauge->open_count++ == 0)
        GAUGE_ADD(&gauge->waited, -clock_now());
}

static inline void gauge_note_partition(struct gauge *gauge, uint64_t bytes, bool is_last)
{
    GAUGE_ADD(&gauge->bytes, bytes);
    GAUGE_ADD(&gauge->finished, is_last);
    if (is_last && --gauge->open_count == 0)
        GAUGE_ADD(&gauge->waited, clock_now());
}

static inline void gauge_read(const struct gauge *gauge, Gs__Activity *activity)
{
    double waited = gauge->waited;
    activity->clock = clock_now();
    activity->waited = waited < 0 ? waited + activity->clock : waited;
    activity->finished = gauge->finished;
    activity->bytes = gauge->bytes;
}
