#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>

#include "deploy/cli/plan/plan.h"
#include "deploy/cli/plan/rates.h"

enum {
    MOST_STRIDES = 8 /* through the table's rows */
};

static const struct {
    const char *key, *words;
} limit_names[LIMIT_COUNT] = {
    [LIMIT_LINKS] = {"links", "the links"},
    [LIMIT_WORKER_MEMORY] = {"worker_memory", "the workers' memory"},
    [LIMIT_WORKER_CORES] = {"worker_cores", "the workers' cores"},
    [LIMIT_GPU_COPIES] = {"gpu_copies", "the copies from and to the GPUs"},
    [LIMIT_SERVER_MEMORY] = {"server_memory", "the spare machines' memory"},
    [LIMIT_SERVER_CORES] = {"server_cores", "the spare machines' cores"},
};

static const char *plural(uint32_t count)
{
    return count == 1 ? "" : "s";
}

static bool is_too_slow(const struct plan *plan, uint32_t index)
{
    return index >= plan->workers && plan->parts[index].share == 0;
}

static uint64_t bytes_of(const struct scenario *scenario)
{
    return scenario->count * dtype_size(scenario->path.dtype);
}

static void print_scenario(const struct plan *plan)
{
    const struct scenario *scenario = &plan->scenario;
    const struct model *model = scenario->model;
    if (model)
        printf("A step of %s, scheduled by %s, with %g ms of compute and ", model->name,
               schedule_names[model->by_priority], model->compute_seconds * 1e3);
    else
        printf("An allreduce of ");
    printf("%.6g MiB of %s", (double)bytes_of(scenario) / MIB, dtype_name(scenario->path.dtype));
    if (scenario->path.wire != WIRE_EXACT)
        printf(" sent as %s", wire_name(scenario->path.wire));
    if (scenario->sync_every)
        printf(" every %" PRId64 " steps", scenario->sync_every);
    if (scenario->max_staleness)
        printf(" asynchronously, with a staleness of %" PRId64, scenario->max_staleness);
    const struct hardware *hardware = &scenario->hardware;
    printf(",\non %u worker machines with %u GPU%s, %u core%s and memory of %g GB/s, over %s. "
           "Predicted:\n\n",
           plan->workers, hardware->gpus, plural(hardware->gpus), hardware->worker.cores,
           plural(hardware->worker.cores), hardware->worker.memory_rate / 1e9,
           hardware->uses_rdma ? "RDMA" : "TCP");
}

static bool shows_mode(const struct plan *plan, enum worker_share mode)
{
    return plan_has_choice(plan) || mode == plan->mode;
}

static void print_time(const struct plan *plan, double seconds)
{
    printf(" %10.2f ms %9.2fx", seconds * 1e3, plan->ring_seconds / seconds);
}

static void print_ring(const struct plan *plan, const char *label, double seconds)
{
    printf("  %-30s", label);
    print_time(plan, seconds);
    putchar('\n');
}

static void print_servers(const struct plan *plan, uint32_t servers)
{
    char label[64];
    snprintf(label, sizeof label, "gradsum, %u spare server%s", servers, plural(servers));
    printf("  %-30s", label);
    for (enum worker_share mode = WORKER_SHARE_CPU; mode < WORKER_SHARE_COUNT; mode++) {
        if (shows_mode(plan, mode))
            print_time(plan, plan->outcomes[mode].seconds[servers]);
    }
    putchar('\n');
}

static void print_times(const struct plan *plan)
{
    struct cluster cluster = plan_cluster(plan);
    uint32_t worth = plan->outcomes[plan->mode].servers_worth_having;
    uint64_t stride = divide_up(plan->offered, MOST_STRIDES);
    printf("  %-30s %13s %10s", "", "Time", "Speed-up");
    if (plan_has_choice(plan))
        printf(" %13s %10s", "With nccl", "Speed-up");
    putchar('\n');
    print_ring(plan, "Ring allreduce", plan->ring_seconds);
    if (plan->scenario.path.wire != WIRE_EXACT)
        print_ring(plan, "Ring allreduce of 16 bits",
                   predict_ring(&plan->scenario, &cluster, WIRE_BF16));
    for (uint32_t servers = 0; servers <= plan->offered; servers++) {
        if (servers % stride == 0 || servers == plan->offered || servers == worth ||
            servers == plan->servers)
            print_servers(plan, servers);
    }
    const uint64_t *spares = plan->rates + plan->workers;
    bool are_equal = memcmp(spares, spares + 1, (plan->offered - 1) * sizeof *spares) == 0;
    printf("\nSpare servers worth having%s: %u%s. More would save under %g%% of the time.\n",
           plan->mode == WORKER_SHARE_NCCL ? " with nccl" : "", worth,
           are_equal || worth == 0 ? "" : ", the fastest", 100 * WORTHWHILE_GAIN);
}

/* Those from `first` up to `end` have one role and one rate, and so the same part. */
static void print_machines(const struct plan *plan, uint32_t first, uint32_t end)
{
    bool is_worker = first < plan->workers;
    uint32_t number = is_worker ? first : first - plan->workers;
    const char *role = is_worker ? "Worker" : "Spare server";
    char label[64];
    if (end - first == 1)
        snprintf(label, sizeof label, "%s %u", role, number);
    else
        snprintf(label, sizeof label, "%ss %u to %u", role, number, number + end - first - 1);
    const char *note = is_too_slow(plan, first) ? "  too slow for a share" : "";
    if (plan->parts[first].limits)
        note = end - first == 1 ? "  limits the job" : "  limit the job";
    printf("  %-26s %9g %10.3g%% %9.0f%%%s\n", label, (double)plan->rates[first] * 8 / 1e9,
           100 * plan->parts[first].share, 100 * plan->parts[first].busy, note);
}

static void print_parts(const struct plan *plan)
{
    char title[64];
    snprintf(title, sizeof title, "With %u spare server%s", plan->servers, plural(plan->servers));
    printf("\n  %-26s %9s %11s %10s\n", title, "Gbit/s", "Share each", "Link busy");
    uint32_t count = plan->workers + plan->servers;
    bool any_limits = false;
    for (uint32_t first = 0, end = 1; first < count; end++) {
        if (end < count && end != plan->workers && plan->rates[end] == plan->rates[first])
            continue;
        print_machines(plan, first, end);
        any_limits |= plan->parts[first].limits;
        first = end;
    }
    if (!any_limits && plan->outcomes[plan->mode].demand.limit == LIMIT_LINKS)
        puts("\nNo one machine limits the job: the links do so together.");
}

void plan_describe_mode(const struct plan *plan, enum worker_share mode, char *text, size_t size)
{
    const struct outcome *outcome = &plan->outcomes[mode];
    snprintf(text, size, "sums %.3g GB/s with %u spare server%s, limited by %s",
             1e-9 / demand_seconds(&outcome->demand), outcome->servers, plural(outcome->servers),
             limit_names[outcome->demand.limit].words);
}

const char *plan_advice(const struct plan *plan)
{
    if (plan->advised == WORKER_SHARE_NCCL)
        return "Use GRADSUM_WORKER_SHARE=nccl, which keeps the workers' share out of their hosts";
    if (plan->scenario.hardware.gpus == 0)
        return "Use GRADSUM_WORKER_SHARE=cpu, the default, since nccl is for GPUs";
    if (scenario_steps_alone(&plan->scenario))
        return "Use GRADSUM_WORKER_SHARE=cpu, the default, since this mode sums in host memory";
    if (!plan_suits_nccl(plan))
        return "Use GRADSUM_WORKER_SHARE=cpu, the default, since NCCL cannot sum this format";
    if (!plan_has_choice(plan))
        return "Use GRADSUM_WORKER_SHARE=cpu, the default, since NCCL's sockets go through the "
               "hosts too";
    return "Use GRADSUM_WORKER_SHARE=cpu, the default, since nccl would gain little";
}

static void print_mode(const struct plan *plan, enum worker_share mode)
{
    const struct outcome *outcome = &plan->outcomes[mode];
    char text[PLAN_TEXT_SIZE];
    plan_describe_mode(plan, mode, text, sizeof text);
    printf("  %-5s %s.\n        A byte crosses a worker's memory %.2g times",
           worker_share_names[mode], text, outcome->demand.worker_crossings);
    if (outcome->servers > 0)
        printf(", and a spare machine's %.2g times", outcome->demand.server_crossings);
    puts(".");
}

void plan_print_text(const struct plan *plan)
{
    print_scenario(plan);
    print_times(plan);
    if (scenario_steps_alone(&plan->scenario) || wire_has_feedback(plan->scenario.path.wire))
        puts(
            "Such steps may learn less than exact ones; gradsum compare --held-out measures that.");
    print_parts(plan);
    printf("\n%s.\n", plan_advice(plan));
    for (enum worker_share mode = WORKER_SHARE_CPU; mode < WORKER_SHARE_COUNT; mode++) {
        if (shows_mode(plan, mode))
            print_mode(plan, mode);
    }
}

static void set_real(json_t *object, const char *key, double value)
{
    json_object_set_new(object, key, json_real(value));
}

static json_t *scenario_as_json(const struct plan *plan)
{
    const struct scenario *scenario = &plan->scenario;
    json_t *line =
        json_pack("{si si si sf sf sI ss ss}", "format", 1, "workers", plan->workers, "servers",
                  plan->servers, "link_bits_per_s", (double)plan->rate * 8, "round_trip_s",
                  scenario->round_trip, "bytes", (json_int_t)bytes_of(scenario), "dtype",
                  dtype_name(scenario->path.dtype), "wire", wire_name(scenario->path.wire));
    if (scenario->sync_every)
        json_object_set_new(line, "sync_every", json_integer(scenario->sync_every));
    if (scenario->max_staleness)
        json_object_set_new(line, "max_staleness", json_integer(scenario->max_staleness));
    if (scenario->model)
        json_object_update_new(line, model_as_json(scenario->model));
    return line;
}

static json_t *machines_as_json(const struct plan *plan)
{
    json_t *machines = json_array();
    for (uint32_t i = 0; i < plan->workers + plan->servers; i++) {
        bool is_worker = i < plan->workers;
        json_array_append_new(
            machines, json_pack("{ss si sf sf sf sb sb}", "role", is_worker ? "worker" : "server",
                                "number", is_worker ? i : i - plan->workers, "link_bits_per_s",
                                (double)plan->rates[i] * 8, "share", plan->parts[i].share, "busy",
                                plan->parts[i].busy, "limits", plan->parts[i].limits, "too_slow",
                                is_too_slow(plan, i)));
    }
    return machines;
}

static json_t *hardware_as_json(const struct hardware *hardware)
{
    return json_pack("{ss si si sf sf sf si sf}", "transport", transport_names[hardware->uses_rdma],
                     "gpus", hardware->gpus, "cores", hardware->worker.cores, "memory_bytes_per_s",
                     hardware->worker.memory_rate, "sum_bytes_per_s", hardware->sum_rate,
                     "copy_bytes_per_s", hardware->copy_rate, "server_cores",
                     hardware->server.cores, "server_memory_bytes_per_s",
                     hardware->server.memory_rate);
}

static json_t *outcome_as_json(const struct outcome *outcome)
{
    const struct demand *demand = &outcome->demand;
    json_t *caps = json_object();
    for (enum limit limit = LIMIT_LINKS; limit < LIMIT_COUNT; limit++) {
        if (demand->seconds[limit] > 0)
            set_real(caps, limit_names[limit].key, 1 / demand->seconds[limit]);
    }
    return json_pack("{si sf ss so sf sf}", "servers", outcome->servers, "predicted_s",
                     outcome->seconds[outcome->servers], "limit", limit_names[demand->limit].key,
                     "most_bytes_per_s", caps, "worker_crossings", demand->worker_crossings,
                     "server_crossings", demand->server_crossings);
}

static json_t *modes_as_json(const struct plan *plan)
{
    json_t *modes = json_object();
    for (enum worker_share mode = WORKER_SHARE_CPU; mode < WORKER_SHARE_COUNT; mode++) {
        if (shows_mode(plan, mode))
            json_object_set_new(modes, worker_share_names[mode],
                                outcome_as_json(&plan->outcomes[mode]));
    }
    return json_pack("{ss ss so}", "worker_share", worker_share_names[plan->mode],
                     "advised_worker_share", worker_share_names[plan->advised], "modes", modes);
}

void plan_print_json(const struct plan *plan)
{
    const struct scenario *scenario = &plan->scenario;
    json_t *line = scenario_as_json(plan), *by_servers = json_array();
    struct cluster cluster = plan_cluster(plan);
    const struct outcome *outcome = &plan->outcomes[plan->mode];
    double seconds = outcome->seconds[plan->servers];
    set_real(line, "predicted_s", seconds);
    set_real(line, "bound_s",
             predict_bound(scenario, &cluster) /
                 (double)max_u64(scenario_steps_alone(scenario), 1));
    set_real(line, "ring_s", plan->ring_seconds);
    if (scenario->path.wire != WIRE_EXACT)
        set_real(line, "ring_16_bit_s", predict_ring(scenario, &cluster, WIRE_BF16));
    set_real(line, "speedup", plan->ring_seconds / seconds);
    json_object_set_new(line, "servers_worth_having", json_integer(outcome->servers_worth_having));
    for (uint32_t servers = 0; servers <= plan->offered; servers++)
        json_array_append_new(by_servers, json_real(outcome->seconds[servers]));
    json_object_set_new(line, "predicted_s_by_servers", by_servers);
    json_object_set_new(line, "machines", machines_as_json(plan));
    json_object_update_new(line, hardware_as_json(&scenario->hardware));
    json_object_update_new(line, modes_as_json(plan));
    json_dumpf(line, stdout, JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(line);
}
