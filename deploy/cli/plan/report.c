#include <jansson.h>
#include <stdio.h>
#include <string.h>

#include "deploy/cli/plan/plan.h"

enum {
    MOST_STRIDES = 8 /* through the table's rows */
};

static bool is_too_slow(const struct plan *plan, uint32_t index)
{
    return index >= plan->workers && plan->parts[index].share == 0;
}

static uint64_t bytes_of(const struct scenario *scenario)
{
    return scenario->count * dtype_size(scenario->dtype);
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
    printf("%.6g MiB of %s", (double)bytes_of(scenario) / MIB, dtype_name(scenario->dtype));
    if (scenario->wire != WIRE_EXACT)
        printf(" sent as %s", wire_name(scenario->wire));
    printf(",\non %u worker machines. Predicted, with the links as the limit:\n\n", plan->workers);
}

static void print_row(const struct plan *plan, const char *label, double seconds)
{
    printf("  %-30s %10.2f ms %9.2fx\n", label, seconds * 1e3, plan->ring_seconds / seconds);
}

static void print_servers(const struct plan *plan, uint32_t servers)
{
    char label[64];
    snprintf(label, sizeof label, "gradsum, %u spare server%s", servers, servers == 1 ? "" : "s");
    print_row(plan, label, plan->seconds[servers]);
}

static void print_times(const struct plan *plan)
{
    struct cluster cluster = plan_cluster(plan);
    uint32_t worth = plan->servers_worth_having;
    uint64_t stride = divide_up(plan->offered, MOST_STRIDES);
    printf("  %-30s %13s %10s\n", "", "Time", "Speed-up");
    print_row(plan, "Ring allreduce", plan->ring_seconds);
    if (plan->scenario.wire != WIRE_EXACT)
        print_row(plan, "Ring allreduce of 16 bits",
                  predict_ring(&plan->scenario, &cluster, WIRE_BF16));
    for (uint32_t servers = 0; servers <= plan->offered; servers++) {
        if (servers % stride == 0 || servers == plan->offered || servers == worth ||
            servers == plan->servers)
            print_servers(plan, servers);
    }
    const uint64_t *spares = plan->rates + plan->workers;
    bool are_equal = memcmp(spares, spares + 1, (plan->offered - 1) * sizeof *spares) == 0;
    printf("\nSpare servers worth having: %u%s. More would save under %g%% of the time.\n", worth,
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
    snprintf(title, sizeof title, "With %u spare server%s", plan->servers,
             plan->servers == 1 ? "" : "s");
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
    if (!any_limits)
        puts("\nNo one machine limits the job: the links do so together.");
}

void plan_print_text(const struct plan *plan)
{
    print_scenario(plan);
    print_times(plan);
    print_parts(plan);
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
                  dtype_name(scenario->dtype), "wire", wire_name(scenario->wire));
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

void plan_print_json(const struct plan *plan)
{
    const struct scenario *scenario = &plan->scenario;
    json_t *line = scenario_as_json(plan), *by_servers = json_array();
    struct cluster cluster = plan_cluster(plan);
    double seconds = plan->seconds[plan->servers];
    set_real(line, "predicted_s", seconds);
    set_real(line, "bound_s", predict_bound(scenario, &cluster));
    set_real(line, "ring_s", plan->ring_seconds);
    if (scenario->wire != WIRE_EXACT)
        set_real(line, "ring_16_bit_s", predict_ring(scenario, &cluster, WIRE_BF16));
    set_real(line, "speedup", plan->ring_seconds / seconds);
    json_object_set_new(line, "servers_worth_having", json_integer(plan->servers_worth_having));
    for (uint32_t servers = 0; servers <= plan->offered; servers++)
        json_array_append_new(by_servers, json_real(plan->seconds[servers]));
    json_object_set_new(line, "predicted_s_by_servers", by_servers);
    json_object_set_new(line, "machines", machines_as_json(plan));
    json_dumpf(line, stdout, JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(line);
}
