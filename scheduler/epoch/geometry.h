/* Sizes the window, the chunks and the partitions from the job's shape and its measured links. */
#pragma once

#include <stdbool.h>

#include "proto/control.pb-c.h"

struct layout {
    uint32_t local_size;
    uint32_t reducer_count; /* 0 for a job that crosses no link */
    uint32_t cpus_per_worker;
};

/* Of an allreduce through one lane. */
struct measurement {
    double bytes_per_second;
    double round_trip;
};

bool geometry_needs_measuring(const struct layout *layout, const Gs__Geometry *wishes);
void geometry_for_measuring(const struct layout *layout, Gs__Geometry *geometry);

/* `measurement` is NULL where none is needed. */
void geometry_choose(const struct layout *layout, const Gs__Geometry *wishes,
                     const struct measurement *measurement, Gs__Geometry *geometry);
