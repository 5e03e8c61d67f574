/* A rank's running totals over all of its groups, for `gradsum status`. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "common/base/clock.h"
#include "proto/control.pb-c.h"

/* Zero it. Callers' threads count the first, and the progress thread all else. */
struct counters {
    _Atomic uint64_t submitted;
    uint64_t finished;
    uint64_t bytes;

    uint64_t open_count; /* operations that are ready and unfinished */
    double open_since;
    double waited; /* the seconds for which there were any, before `open_since` */
};

static inline void counters_note_ready(struct counters *counters)
{
    if (counters->open_count++ == 0)
        counters->open_since = clock_now();
}

static inline void counters_note_partition(struct counters *counters, uint64_t bytes, bool is_last)
{
    counters->bytes += bytes;
    counters->finished += is_last;
    if (is_last && --counters->open_count == 0)
        counters->waited += clock_now() - counters->open_since;
}

static inline void counters_read(const struct counters *counters, Gs__Activity *activity)
{
    activity->clock = clock_now();
    activity->waited =
        counters->waited + (counters->open_count ? activity->clock - counters->open_since : 0);
    activity->submitted = counters->submitted;
    activity->finished = counters->finished;
    activity->bytes = counters->bytes;
}
