/* How long a sum or a training step takes. Times are in seconds. */
#pragma once

#include "common/control/shares.h"
#include "common/settings/settings.h"
#include "deploy/cli/plan/hardware.h"
#include "worker/apps/bench/replay/models.h"

/* A cluster here has from 2 to MAX_MACHINES workers, and at most as many spare servers. */
enum {
    MOST_LINKS = 2 * MAX_MACHINES
};

struct scenario {
    double round_trip;
    const struct model *model; /* NULL for one sum */
    uint64_t count;            /* of all elements */
    int64_t sync_every;        /* a model's local steps between sums; 0 for none */
    int64_t max_staleness;     /* 0 unless a model trains asynchronously */
    struct path path;
    struct hardware hardware;
};

/* The most steps that one sum serves, or 0 if ranks do not step by their own gradients. */
static inline int64_t scenario_steps_alone(const struct scenario *scenario)
{
    return scenario->sync_every ? scenario->sync_every : scenario->max_staleness;
}

static inline double usual_round_trip(bool uses_rdma)
{
    return uses_rdma ? 10e-6 : 100e-6;
}

/* The least time in which any scheme could sum the bytes over these links. */
double predict_bound(const struct scenario *scenario, const struct cluster *cluster);

/* Those that the scheduler would choose. */
void predict_weights(const struct scenario *scenario, const struct cluster *cluster,
                     uint64_t *weights);

struct demand predict_demand(const struct scenario *scenario, const struct cluster *cluster);

double predict_gradsum(const struct scenario *scenario, const struct cluster *cluster);

/* A perfect ring that sends `wire`, and overlaps a model's buckets with its backward pass. Over
 * TCP, the hosts limit it too. */
double predict_ring(const struct scenario *scenario, const struct cluster *cluster,
                    enum wire_format wire);
