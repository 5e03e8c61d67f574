#include <jansson.h>
#include <stdio.h>

#include "deploy/cli/plan/plan.h"

enum {
    MOST_STRIDES = 8 /* through the table's rows */
};

static double seconds_with(const struct plan *plan, uint32_t servers)
{
    return plan->seconds[min_u64(servers, plan->scenario.workers)];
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
    printf(",\non %u worker machines at %g Gbit/s. Predicted, with the links as the limit:\n\n",
           scenario->workers, scenario->bytes_per_second * 8 / 1e9);
}

static void print_row(const struct plan *plan, const char *label, double seconds)
{
    printf("  %-30s %10.2f ms %9.2fx\n", label, seconds * 1e3, plan->ring_seconds / seconds);
}

static void print_servers(const struct plan *plan, uint32_t servers)
{
    char label[64];
    snprintf(label, sizeof label, "gradsum, %u spare server%s", servers, servers == 1 ? "" : "s");
    print_row(plan, label, seconds_with(plan, servers));
}

void plan_print_text(const struct plan *plan)
{
    uint32_t workers = plan->scenario.workers, worth = plan->servers_worth_having;
    print_scenario(plan);
    printf("  %-30s %13s %10s\n", "", "Time", "Speed-up");
    print_row(plan, "Ring allreduce", plan->ring_seconds);
    if (plan->scenario.wire != WIRE_EXACT)
        print_row(plan, "Ring allreduce of 16 bits", predict_ring(&plan->scenario, WIRE_BF16));
    for (uint32_t servers = 0; servers <= max_u64(workers, plan->servers); servers++) {
        bool regular = servers < workers && servers % divide_up(workers, MOST_STRIDES) == 0;
        if (regular || servers == workers || servers == worth || servers == plan->servers)
            print_servers(plan, servers);
    }
    printf("\nSpare servers worth having: %u. More would save under %g%% of the time.\n", worth,
           100 * WORTHWHILE_GAIN);
}

static void set_real(json_t *object, const char *key, double value)
{
    json_object_set_new(object, key, json_real(value));
}

static json_t *scenario_as_json(const struct plan *plan)
{
    const struct scenario *scenario = &plan->scenario;
    json_t *line =
        json_pack("{si si si sf sf sI ss ss}", "format", 1, "workers", scenario->workers, "servers",
                  plan->servers, "link_bits_per_s", scenario->bytes_per_second * 8, "round_trip_s",
                  scenario->round_trip, "bytes", (json_int_t)bytes_of(scenario), "dtype",
                  dtype_name(scenario->dtype), "wire", wire_name(scenario->wire));
    if (scenario->model)
        json_object_update_new(line, model_as_json(scenario->model));
    return line;
}

void plan_print_json(const struct plan *plan)
{
    const struct scenario *scenario = &plan->scenario;
    json_t *line = scenario_as_json(plan), *by_servers = json_array();
    double seconds = seconds_with(plan, plan->servers);
    set_real(line, "predicted_s", seconds);
    set_real(line, "bound_s", predict_bound(scenario, plan->servers));
    set_real(line, "ring_s", plan->ring_seconds);
    if (scenario->wire != WIRE_EXACT)
        set_real(line, "ring_16_bit_s", predict_ring(scenario, WIRE_BF16));
    set_real(line, "speedup", plan->ring_seconds / seconds);
    json_object_set_new(line, "servers_worth_having", json_integer(plan->servers_worth_having));
    for (uint32_t servers = 0; servers <= scenario->workers; servers++)
        json_array_append_new(by_servers, json_real(plan->seconds[servers]));
    json_object_set_new(line, "predicted_s_by_servers", by_servers);
    json_dumpf(line, stdout, JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(line);
}
