/* gradsum plan: what a cluster would gain over ring allreduce, before anyone rents it. */
#include <inttypes.h>
#include <stdio.h>

#include "common/base/cli.h"
#include "deploy/cli/commands.h"
#include "deploy/cli/plan/plan.h"
#include "deploy/cli/plan/rates.h"

/* In the order of enum dtype. */
static const char *const dtype_names[] = {"f32", "f16", "bf16", "f64", NULL};

/* From here on, a link is taken to have RDMA. */
#define USUAL_RATE_OF_RDMA (100000000000 / 8)

#define QUOTED(text) #text
#define DEFAULT(value) " (default " QUOTED(value) ")"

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
    if (expected != PLAN_UNSET && expected != count)
        cli_refuse(command, "--%ss is %" PRId64 ", but --%s lists %u", role, expected, option,
                   count);
    return count;
}

/* Without --servers or a list of them, the plan's number of them stays PLAN_UNSET. */
static void settle_machines(const struct cli_command *command, const struct machines *given,
                            struct plan *plan)
{
    if (!given->worker_rates && (given->workers == PLAN_UNSET || !given->rate))
        cli_refuse(command, "give --workers and --rate, or --worker-rates");
    plan->rate = given->rate ? rate_read(command, "rate", given->rate) : 0;
    plan->workers = (uint32_t)given->workers;
    if (given->worker_rates)
        plan->workers =
            read_list(command, "worker", given->worker_rates, given->workers, plan->rates);
    else
        for (uint32_t i = 0; i < plan->workers; i++)
            plan->rates[i] = plan->rate;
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
    plan_offer_servers(plan);
}

/* The options that describe the hosts. Rates are in GB/s, and 0 is the workers' value. */
struct hosts_given {
    int64_t gpus, cores, server_cores;
    double memory_rate, server_memory_rate, sum_rate, copy_rate, round_trip_us;
    int transport;
};

static void settle_hosts(const struct hosts_given *given, struct plan *plan)
{
    struct host_limits worker = {given->memory_rate * 1e9, (uint32_t)given->cores}, server = worker;
    if (given->server_memory_rate > 0)
        server.memory_rate = given->server_memory_rate * 1e9;
    if (given->server_cores > 0)
        server.cores = (uint32_t)given->server_cores;
    bool uses_rdma = given->transport < 0 ? plan->rate >= USUAL_RATE_OF_RDMA : given->transport;
    plan->scenario.hardware = (struct hardware){
        worker,   server, given->sum_rate * 1e9, given->copy_rate * 1e9, (uint32_t)given->gpus,
        uses_rdma};
    plan->scenario.round_trip =
        given->round_trip_us < 0 ? usual_round_trip(uses_rdma) : given->round_trip_us / 1e6;
}

static void settle_count(const struct cli_command *command, struct scenario *scenario,
                         uint64_t bytes)
{
    uint64_t width = dtype_size(scenario->path.dtype);
    if ((bytes > 0) == (scenario->model != NULL))
        cli_refuse(command, "give either --model, or --bytes above 0");
    if (scenario_steps_alone(scenario) &&
        !(scenario->model && scenario->model->compute_seconds > 0))
        cli_refuse(command, "%s needs --model and --compute-ms",
                   scenario->sync_every ? "--sync-every" : "--max-staleness");
    if (scenario->max_staleness && (scenario->sync_every || wire_has_feedback(scenario->path.wire)))
        cli_refuse(command,
                   "--max-staleness cannot have --sync-every, or a --wire that has error feedback");
    if (bytes % width != 0 || bytes > INT64_MAX)
        cli_refuse(command, "--bytes must be a multiple of %" PRIu64 " for %s, below 2^63", width,
                   dtype_name(scenario->path.dtype));
    if (!wire_suits(scenario->path.wire, scenario->path.dtype, REDUCE_SUM))
        cli_refuse(command, "--wire %s is for f32, not %s", wire_name(scenario->path.wire),
                   dtype_name(scenario->path.dtype));
    scenario->count = scenario->model ? scenario->model->count : bytes / width;
}

/* Returns whether to print JSON. */
static bool read_command_line(int argc, char **argv, struct plan *plan, struct model *model)
{
    struct model_choice choice = MODEL_CHOICE_INIT;
    struct machines machines = {PLAN_UNSET, .servers = PLAN_UNSET};
    struct hosts_given hosts = {USUAL_GPUS,
                                USUAL_CORES,
                                .memory_rate = USUAL_MEMORY_GB_PER_S,
                                .sum_rate = USUAL_SUM_GB_PER_S,
                                .copy_rate = USUAL_COPY_GB_PER_S,
                                .round_trip_us = -1,
                                .transport = -1};
    uint64_t bytes = 0;
    int64_t sync_every = 0, max_staleness = 0;
    int dtype = DTYPE_F32, wire = WIRE_EXACT, mode = -1;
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
        {"transport", CLI_CHOICE, &hosts.transport, .choices = transport_names,
         .help = "Between machines (default: rdma from 100gbit on)"},
        {"round-trip-us", CLI_NUMBER, &hosts.round_trip_us, "T",
         "Between two machines (default 100, or 10 with rdma)", .max = 1e7},
        {"gpus", CLI_INTEGER, &hosts.gpus, "N",
         "Of each worker; 0 for host tensors" DEFAULT(USUAL_GPUS), .max = MAX_LOCAL_SIZE},
        {"cores", CLI_INTEGER, &hosts.cores, "N", "Of each machine" DEFAULT(USUAL_CORES), .min = 1,
         .max = 1e6},
        {"memory-gb-per-s", CLI_NUMBER, &hosts.memory_rate, "R",
         "What a machine's memory reads and writes" DEFAULT(USUAL_MEMORY_GB_PER_S), .min = 1e-3,
         .max = 1e6},
        {"sum-gb-per-s", CLI_NUMBER, &hosts.sum_rate, "R",
         "The inputs that one core sums" DEFAULT(USUAL_SUM_GB_PER_S), .min = 1e-3, .max = 1e6},
        {"copy-gb-per-s", CLI_NUMBER, &hosts.copy_rate, "R",
         "Between one GPU and its host, each way" DEFAULT(USUAL_COPY_GB_PER_S), .min = 1e-3,
         .max = 1e6},
        {"server-cores", CLI_INTEGER, &hosts.server_cores, "N", "If a spare machine's differ",
         .min = 1, .max = 1e6},
        {"server-memory-gb-per-s", CLI_NUMBER, &hosts.server_memory_rate, "R", "Likewise",
         .min = 1e-3, .max = 1e6},
        {"worker-share", CLI_CHOICE, &mode, .choices = worker_share_names,
         .help = "GRADSUM_WORKER_SHARE (default: the one that it advises)"},
        {"bytes", CLI_SIZE, &bytes, "SIZE", .help = "One allreduce of this size: bytes, K, M or G"},
        MODEL_OPTIONS(choice),
        {"dtype", CLI_CHOICE, &dtype, .help = "The elements' type (default f32)",
         .choices = dtype_names},
        {"wire", CLI_CHOICE, &wire, .help = "How f32 travels (default exact)",
         .choices = wire_names()},
        {"sync-every", CLI_INTEGER, &sync_every, "H",
         "Local steps: gradsum sums the model every H steps", .min = 1, .max = 1e6},
        {"max-staleness", CLI_INTEGER, &max_staleness, "S",
         "Asynchronous training, with this GRADSUM_MAX_STALENESS", .min = 1, .max = MAX_STALENESS},
        {"json", CLI_FLAG, &json, .help = "Print the plan as one line of JSON"},
        {0},
    };
    const struct cli_command command = {
        .name = "gradsum plan",
        .usage = "(--workers N --rate RATE | --worker-rates LIST)\n"
                 "           (--model NAME | --bytes SIZE) [OPTION...]",
        .summary =
            "Predicts the time of a training step or a sum, beside a perfect ring allreduce,\n"
            "how many spare servers are worth having, each machine's share, what limits the job,\n"
            "and whether NCCL should sum the workers' share. It runs nothing; gradsum doctor\n"
            "measures a host, and prints the options that describe it.",
        .example = "gradsum plan --workers 8 --rate 25gbit --model bert-large --compute-ms 400",
        .options = options,
    };
    cli_parse(&command, argc, argv);
    settle_machines(&command, &machines, plan);
    plan->scenario = (struct scenario){
        .model = model_build(&command, &choice, model) ? model : NULL,
        .sync_every = sync_every,
        .max_staleness = max_staleness,
        .path = {(enum dtype)dtype, .wire = (enum wire_format)wire},
    };
    plan->mode = mode < 0 ? PLAN_UNSET : (uint32_t)mode;
    settle_hosts(&hosts, plan);
    if (plan->mode == WORKER_SHARE_NCCL && !plan_suits_nccl(plan))
        cli_refuse(&command, "--worker-share nccl needs GPUs, a --wire of exact, bf16 or fp16, and "
                             "neither --sync-every nor --max-staleness");
    settle_count(&command, &plan->scenario, bytes);
    return json;
}

int plan_main(int argc, char **argv)
{
    struct model model;
    struct plan plan = {0};
    bool json = read_command_line(argc, argv, &plan, &model);
    plan_work_out(&plan);
    (json ? plan_print_json : plan_print_text)(&plan);
    return 0;
}
