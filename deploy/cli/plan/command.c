/* gradsum plan: what a cluster would gain over ring allreduce, before anyone rents it. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/cli.h"
#include "deploy/cli/commands.h"
#include "deploy/cli/plan/plan.h"
#include "deploy/cli/plan/rates.h"

/* In the order of enum dtype. */
static const char *const dtype_names[] = {"f32", "f16", "bf16", "f64", NULL};

#define UNSET UINT32_MAX

/* The options that describe the cluster. */
struct machines {
    int64_t workers, servers;
    const char *rate, *worker_rates, *server_rates;
};

/* `role` is "worker" or "server". Returns how many the list has. */
static uint32_t read_list(const struct cli_command *command, const char *role, const char *text,
                          int64_t expected, uint64_t *rates)
{
    char option[16];
    snprintf(option, sizeof option, "%s-rates", role);
    uint32_t count = rates_read(command, option, text, rates);
    if (expected != UNSET && expected != count)
        cli_refuse(command, "--%ss is %" PRId64 ", but --%s lists %u", role, expected, option,
                   count);
    return count;
}

static void repeat(uint64_t *rates, uint32_t count, uint64_t rate)
{
    for (uint32_t i = 0; i < count; i++)
        rates[i] = rate;
}

/* Without --servers or a list of them, the plan's number of them stays UNSET. */
static void settle_machines(const struct cli_command *command, const struct machines *given,
                            struct plan *plan)
{
    if (!given->worker_rates && (given->workers == UNSET || !given->rate))
        cli_refuse(command, "give --workers and --rate, or --worker-rates");
    plan->rate = given->rate ? rate_read(command, "rate", given->rate) : 0;
    plan->workers = (uint32_t)given->workers;
    if (given->worker_rates)
        plan->workers =
            read_list(command, "worker", given->worker_rates, given->workers, plan->rates);
    else
        repeat(plan->rates, plan->workers, plan->rate);
    if (plan->workers < 2)
        cli_refuse(command, "--worker-rates must list at least 2 machines, as 2x25gbit does");
    if (!given->rate)
        plan->rate = cluster_slowest_machine(&(struct cluster){plan->workers, 0, plan->rates});

    uint64_t *spares = plan->rates + plan->workers;
    if (given->server_rates) {
        plan->servers = read_list(command, "server", given->server_rates, given->servers, spares);
        plan->offered = plan->servers;
        return;
    }
    plan->servers = (uint32_t)given->servers;
    plan->offered = max_u64(plan->workers, plan->servers == UNSET ? 0 : plan->servers);
    repeat(spares, plan->offered, plan->rate);
}

static void settle_count(const struct cli_command *command, struct scenario *scenario,
                         uint64_t bytes)
{
    uint64_t width = dtype_size(scenario->dtype);
    if ((bytes > 0) == (scenario->model != NULL))
        cli_refuse(command, "give either --model, or --bytes above 0");
    if (bytes % width != 0 || bytes > INT64_MAX)
        cli_refuse(command, "--bytes must be a multiple of %" PRIu64 " for %s, below 2^63", width,
                   dtype_name(scenario->dtype));
    if (!wire_suits(scenario->wire, scenario->dtype, REDUCE_SUM))
        cli_refuse(command, "--wire %s is for f32, not %s", wire_name(scenario->wire),
                   dtype_name(scenario->dtype));
    scenario->count = scenario->model ? scenario->model->count : bytes / width;
}

/* Returns whether to print JSON. */
static bool read_command_line(int argc, char **argv, struct plan *plan, struct model *model)
{
    struct model_choice choice = MODEL_CHOICE_INIT;
    struct machines machines = {UNSET, .servers = UNSET};
    double round_trip_us = 100;
    uint64_t bytes = 0;
    int dtype = DTYPE_F32, wire = WIRE_EXACT;
    bool json = false;
    const struct cli_option options[] = {
        {"workers", CLI_INTEGER, &machines.workers, "N",
         "Worker machines, however many GPUs each has", .min = 2, .max = MAX_MACHINES},
        {"servers", CLI_INTEGER, &machines.servers, "K",
         "Spare machines (default: those worth having)", .max = MAX_MACHINES},
        {"rate", CLI_TEXT, &machines.rate, "RATE",
         .help = "Of each unlisted machine's link, such as 400mbit or 25gbit"},
        {"worker-rates", CLI_TEXT, &machines.worker_rates, "LIST",
         .help = "Each worker's, such as 3x25gbit,10gbit; the least is the default --rate"},
        {"server-rates", CLI_TEXT, &machines.server_rates, "LIST",
         .help = "Each spare machine's, likewise"},
        {"round-trip-us", CLI_NUMBER, &round_trip_us, "T", "Between two machines (default 100)",
         .max = 1e7},
        {"bytes", CLI_SIZE, &bytes, "SIZE", .help = "One allreduce of this size: bytes, K, M or G"},
        MODEL_OPTIONS(choice),
        {"dtype", CLI_CHOICE, &dtype, .help = "The elements' type (default f32)",
         .choices = dtype_names},
        {"wire", CLI_CHOICE, &wire, .help = "How f32 travels (default exact)",
         .choices = wire_names()},
        {"json", CLI_FLAG, &json, .help = "Print the plan as one line of JSON"},
        {0},
    };
    const struct cli_command command = {
        .name = "gradsum plan",
        .usage = "(--workers N --rate RATE | --worker-rates LIST)\n"
                 "           (--model NAME | --bytes SIZE) [OPTION...]",
        .summary =
            "Predicts the time of a training step or a sum, beside a perfect ring allreduce,\n"
            "how many spare servers are worth having, and each machine's share. It runs\n"
            "nothing, and takes the links to be the limit, not the CPUs.",
        .example = "gradsum plan --workers 8 --rate 25gbit --model bert-large --compute-ms 400",
        .options = options,
    };
    cli_parse(&command, argc, argv);
    settle_machines(&command, &machines, plan);
    plan->scenario = (struct scenario){
        .round_trip = round_trip_us / 1e6,
        .model = model_build(&command, &choice, model) ? model : NULL,
        .dtype = (enum dtype)dtype,
        .wire = (enum wire_format)wire,
    };
    settle_count(&command, &plan->scenario, bytes);
    return json;
}

static int compare_descending(const void *a, const void *b)
{
    uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;
    return (first < second) - (first > second);
}

static void work_out_times(struct plan *plan)
{
    uint64_t rates[MOST_LINKS];
    memcpy(rates, plan->rates, sizeof rates);
    qsort(rates + plan->workers, plan->offered, sizeof *rates, compare_descending);
    struct cluster cluster = {plan->workers, 0, rates};
    plan->ring_seconds = predict_ring(&plan->scenario, &cluster, WIRE_EXACT);
    double best = INFINITY;
    for (; cluster.server_count <= plan->offered; cluster.server_count++) {
        plan->seconds[cluster.server_count] = predict_gradsum(&plan->scenario, &cluster);
        best = fmin(best, plan->seconds[cluster.server_count]);
    }
    while (plan->seconds[plan->servers_worth_having] * (1 - WORTHWHILE_GAIN) > best)
        plan->servers_worth_having++;
    if (plan->servers == UNSET)
        plan->servers = plan->servers_worth_having;
}

static void work_out_parts(struct plan *plan)
{
    struct cluster cluster = plan_cluster(plan);
    uint64_t weights[MOST_LINKS];
    predict_weights(&cluster, weights);
    double total = 0, longest = shares_time(&cluster, weights), bound = shares_bound(&cluster);
    for (uint32_t i = 0; i < cluster_size(&cluster); i++)
        total += (double)weights[i];
    for (uint32_t i = 0; i < cluster_size(&cluster); i++) {
        double share = (double)weights[i] / total;
        double seconds = shares_load(&cluster, i, share) / (double)plan->rates[i];
        bool limits = i < plan->workers && bound * (double)plan->rates[i] < 1.0001;
        plan->parts[i] = (struct part){share, seconds / longest, limits};
    }
}

int plan_main(int argc, char **argv)
{
    struct model model;
    struct plan plan = {0};
    bool json = read_command_line(argc, argv, &plan, &model);
    work_out_times(&plan);
    work_out_parts(&plan);
    (json ? plan_print_json : plan_print_text)(&plan);
    return 0;
}
