/* How long a sum or a training step takes where links are the limit. Times are in seconds. */
#pragma once

#include "proto/wire.h"
#include "worker/apps/bench/replay/models.h"

struct scenario {
    uint32_t workers;        /* machines; at least 2 */
    double bytes_per_second; /* of each link, each way */
    double round_trip;
    const struct model *model; /* NULL for one sum */
    uint64_t count;            /* of all elements */
    enum dtype dtype;
    enum wire_format wire;
};

/* The least time in which any scheme could sum the bytes. */
double predict_bound(const struct scenario *scenario, uint32_t servers);

double predict_gradsum(const struct scenario *scenario, uint32_t servers);

/* A perfect ring that sends `wire`, and overlaps a model's buckets with its backward pass. */
double predict_ring(const struct scenario *scenario, enum wire_format wire);
