/* What gradsum plan answers, and gradsum doctor advises from. */
#pragma once

#include "deploy/cli/plan/predict.h"

/* More spare servers, or NCCL, are not worth having if they cannot shorten the time by this much.
 */
#define WORTHWHILE_GAIN 0.05

#define PLAN_UNSET UINT32_MAX

enum {
    PLAN_TEXT_SIZE = 128
};

/* What one machine does. */
struct part {
    double share;
    double busy; /* its link's time, over that of the job's limit */
    bool limits; /* it is a worker whose one copy of the tensor takes as long as that */
};

/* The job in one mode. */
struct outcome {
    double seconds[MAX_MACHINES + 1]; /* with that many of the fastest offered servers */
    uint32_t servers_worth_having;
    uint32_t servers;     /* as asked for, or else those worth having */
    struct demand demand; /* with `servers` */
};

struct plan {
    struct scenario scenario;
    uint64_t rate; /* of a machine that is in no list */
    uint32_t workers;
    uint32_t
        offered; /* spare servers to choose from: those listed, or at least one for each worker */
    uint32_t servers;           /* as asked for, or PLAN_UNSET; then as in the mode's outcome */
    uint32_t mode;              /* likewise, and then the advised one */
    uint64_t rates[MOST_LINKS]; /* the workers' and then the offered servers', as they were given */

    /* The answers. */
    struct outcome outcomes[WORKER_SHARE_COUNT];
    enum worker_share advised;
    struct part parts[MOST_LINKS]; /* with `servers` and `mode` */
    double ring_seconds;
};

static inline struct cluster plan_cluster(const struct plan *plan)
{
    return (struct cluster){plan->workers, plan->servers, plan->rates};
}

/* Offers spare servers of the plan's rate. */
void plan_offer_servers(struct plan *plan);

void plan_work_out(struct plan *plan);

/* Whether NCCL can take the workers' share, and whether that also keeps it out of the hosts. */
bool plan_suits_nccl(const struct plan *plan);
bool plan_has_choice(const struct plan *plan);

/* As in "sums 206 GB/s with 4 spare servers, limited by the links". */
void plan_describe_mode(const struct plan *plan, enum worker_share mode, char *text, size_t size);

/* Which mode to use, and why. */
const char *plan_advice(const struct plan *plan);

void plan_print_text(const struct plan *plan);
void plan_print_json(const struct plan *plan);
