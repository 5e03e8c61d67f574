#include "deploy/cli/plan/plan.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

void plan_offer_servers(struct plan *plan)
{
    plan->offered = max_u64(plan->workers, plan->servers == PLAN_UNSET ? 0 : plan->servers);
    for (uint32_t i = 0; i < plan->offered; i++)
        plan->rates[plan->workers + i] = plan->rate;
}

/* NCCL adds plain elements, and no blocks of them. Changes in weights are summed in host memory. */
bool plan_suits_nccl(const struct plan *plan)
{
    return plan->scenario.hardware.gpus > 0 && !scenario_steps_alone(&plan->scenario) &&
           wire_codec(plan->scenario.path.wire)->unit_count == 1;
}

bool plan_has_choice(const struct plan *plan)
{
    return plan_suits_nccl(plan) && plan->scenario.hardware.uses_rdma;
}

static int compare_descending(const void *a, const void *b)
{
    uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;
    return (first < second) - (first > second);
}

static void work_out_mode(struct plan *plan, enum worker_share mode, const uint64_t *sorted_rates)
{
    struct scenario scenario = plan->scenario;
    struct outcome *outcome = &plan->outcomes[mode];
    struct cluster cluster = {plan->workers, 0, sorted_rates};
    scenario.path.by_nccl = mode == WORKER_SHARE_NCCL;
    double best = INFINITY;
    for (; cluster.server_count <= plan->offered; cluster.server_count++) {
        outcome->seconds[cluster.server_count] = predict_gradsum(&scenario, &cluster);
        best = fmin(best, outcome->seconds[cluster.server_count]);
    }
    while (outcome->seconds[outcome->servers_worth_having] * (1 - WORTHWHILE_GAIN) > best)
        outcome->servers_worth_having++;
    outcome->servers = plan->servers == PLAN_UNSET ? outcome->servers_worth_having : plan->servers;
    cluster.server_count = outcome->servers;
    outcome->demand = predict_demand(&scenario, &cluster);
}

/* NCCL has to earn its place, since a sum's bits then follow the shares. */
static enum worker_share advise(const struct plan *plan)
{
    const struct outcome *cpu = &plan->outcomes[WORKER_SHARE_CPU],
                         *nccl = &plan->outcomes[WORKER_SHARE_NCCL];
    double enough = 1 - WORTHWHILE_GAIN;
    bool gains = demand_seconds(&nccl->demand) < demand_seconds(&cpu->demand) * enough &&
                 nccl->seconds[nccl->servers] < cpu->seconds[cpu->servers] * enough;
    return plan_has_choice(plan) && gains ? WORKER_SHARE_NCCL : WORKER_SHARE_CPU;
}

static void work_out_parts(struct plan *plan)
{
    const struct demand *demand = &plan->outcomes[plan->mode].demand;
    struct cluster cluster = plan_cluster(plan);
    uint64_t weights[MOST_LINKS];
    predict_weights(&plan->scenario, &cluster, weights);
    double total = 0, bound = shares_bound(&cluster);
    double longest =
        shares_time(&cluster, weights) * demand_seconds(demand) / demand->seconds[LIMIT_LINKS];
    for (uint32_t i = 0; i < cluster_size(&cluster); i++)
        total += (double)weights[i];
    for (uint32_t i = 0; i < cluster_size(&cluster); i++) {
        double share = (double)weights[i] / total;
        double seconds = shares_load(&cluster, i, share) / (double)plan->rates[i];
        bool limits = demand->limit == LIMIT_LINKS && i < plan->workers &&
                      bound * (double)plan->rates[i] < 1.0001;
        plan->parts[i] = (struct part){share, seconds / longest, limits};
    }
}

void plan_work_out(struct plan *plan)
{
    uint64_t rates[MOST_LINKS];
    memcpy(rates, plan->rates, sizeof rates);
    qsort(rates + plan->workers, plan->offered, sizeof *rates, compare_descending);
    plan->ring_seconds =
        predict_ring(&plan->scenario, &(struct cluster){plan->workers, 0, rates}, WIRE_EXACT);
    work_out_mode(plan, WORKER_SHARE_CPU, rates);
    if (plan_has_choice(plan) || plan->mode == WORKER_SHARE_NCCL)
        work_out_mode(plan, WORKER_SHARE_NCCL, rates);
    plan->advised = advise(plan);
    plan->mode = plan->mode == PLAN_UNSET ? plan->advised : plan->mode;
    plan->servers = plan->outcomes[plan->mode].servers;
    plan->scenario.path.by_nccl = plan->mode == WORKER_SHARE_NCCL;
    work_out_parts(plan);
}
