/* What gradsum plan answers. */
#pragma once

#include "deploy/cli/plan/predict.h"

/* More spare servers are not worth having if they cannot shorten the time by this much. */
#define WORTHWHILE_GAIN 0.05

/* What one machine does. */
struct part {
    double share;
    double busy; /* its link's time, over that of the busiest */
    bool limits; /* it is a worker whose one copy of the tensor takes as long as the bound */
};

struct plan {
    struct scenario scenario;
    uint64_t rate; /* of a machine that is in no list */
    uint32_t workers;
    uint32_t
        offered; /* spare servers to choose from: those listed, or at least one for each worker */
    uint32_t servers; /* as asked for, or else those worth having */
    uint32_t servers_worth_having;
    uint64_t rates[MOST_LINKS]; /* the workers' and then the offered servers', as they were given */
    struct part parts[MOST_LINKS]; /* with `servers` */
    double ring_seconds;
    double seconds[MAX_MACHINES + 1]; /* with that many of the fastest offered servers */
};

static inline struct cluster plan_cluster(const struct plan *plan)
{
    return (struct cluster){plan->workers, plan->servers, plan->rates};
}

void plan_print_text(const struct plan *plan);
void plan_print_json(const struct plan *plan);
