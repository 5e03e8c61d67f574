/* Sizes the window, the chunks and the partitions from the job's shape and its measured links. */
#pragma once

#include <stdbool.h>

#include "proto/control.pb-c.h"

struct layout {
    uint32_t local_size;
    uint32_t reducer_count; /* as shares_count() gives it; 0 for a job that crosses no link */
    uint32_t cpus_per_worker;
};

/* Of an allreduce. */
struct measurement {
    double bytes_per_second;
    double round_trip;
};

/* `measurement` may be NULL. */
void geometry_choose(const struct layout *layout, const Gs__Geometry *wishes,
                     const struct measurement *measurement, Gs__Geometry *geometry);

/* Lowers the window and the chunks to what suits these links, unless the user has set them. */
void geometry_narrow(const struct layout *layout, const Gs__Geometry *wishes,
                     const struct measurement *measurement, Gs__Geometry *geometry);

/* `bytes_per_second` is 0 if the links were not measured. */
void geometry_log(const Gs__Geometry *geometry, double bytes_per_second, double round_trip);
