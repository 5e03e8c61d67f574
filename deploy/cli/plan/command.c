/* gradsum plan: what a cluster would gain over ring allreduce, before anyone rents it. */
#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/cli.h"
#include "common/base/parse.h"
#include "deploy/cli/commands.h"
#include "deploy/cli/plan/plan.h"

/* In the order of enum dtype. */
static const char *const dtype_names[] = {"f32", "f16", "bf16", "f64", NULL};

/* Bytes are refused, since "GB/s" and "Gb/s" differ only in case. */
static double read_rate(const struct cli_command *command, const char *text)
{
    static const char *const prefixes = "kmgt", *const units[] = {"bit", "bit/s", "bps", NULL};
    char *end = NULL;
    double number = strtod(text, &end);
    end += *end == ' ';
    const char *prefix = *end ? strchr(prefixes, tolower((unsigned char)*end)) : NULL;
    int unit = 0;
    double bits = prefix ? number * pow(1e3, (double)(prefix - prefixes + 1)) : 0;
    if (!(bits >= 1e3 && bits <= 1e15) || !parse_choice(end + 1, units, &unit) ||
        (end[1] == 'B' && strcmp(units[unit], "bps") == 0))
        cli_refuse(command, "--rate takes bits a second, such as 400mbit or 25gbit, not '%s'",
                   text);
    return bits / 8;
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

/* Returns whether to print JSON. Without --servers, the plan has UINT32_MAX of them. */
static bool read_command_line(int argc, char **argv, struct plan *plan, struct model *model)
{
    struct model_choice choice = MODEL_CHOICE_INIT;
    int64_t workers = 0, servers = UINT32_MAX;
    const char *rate = "";
    double round_trip_us = 100;
    uint64_t bytes = 0;
    int dtype = DTYPE_F32, wire = WIRE_EXACT;
    bool json = false;
    const struct cli_option options[] = {
        {"workers", CLI_INTEGER, &workers, "N", "Worker machines, however many GPUs each has",
         .required = true, .min = 2, .max = MAX_MACHINES},
        {"servers", CLI_INTEGER, &servers, "K", "Spare machines (default: those worth having)",
         .max = MAX_MACHINES},
        {"rate", CLI_TEXT, &rate, "RATE", "Of each machine's link, such as 400mbit or 25gbit",
         .required = true},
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
        .usage = "--workers N --rate RATE (--model NAME | --bytes SIZE) [OPTION...]",
        .summary =
            "Predicts the time of a training step or a sum, beside a perfect ring allreduce,\n"
            "and how many spare servers are worth having. It runs nothing, and takes the\n"
            "links to be the limit, not the CPUs.",
        .example = "gradsum plan --workers 8 --rate 25gbit --model bert-large --compute-ms 400",
        .options = options,
    };
    cli_parse(&command, argc, argv);
    plan->scenario = (struct scenario){
        .workers = (uint32_t)workers,
        .bytes_per_second = read_rate(&command, rate),
        .round_trip = round_trip_us / 1e6,
        .model = model_build(&command, &choice, model) ? model : NULL,
        .dtype = (enum dtype)dtype,
        .wire = (enum wire_format)wire,
    };
    plan->servers = (uint32_t)servers;
    settle_count(&command, &plan->scenario, bytes);
    return json;
}

static void work_out(struct plan *plan)
{
    const struct scenario *scenario = &plan->scenario;
    double best = INFINITY;
    for (uint32_t servers = 0; servers <= scenario->workers; servers++) {
        plan->seconds[servers] = predict_gradsum(scenario, servers);
        best = fmin(best, plan->seconds[servers]);
    }
    while (plan->seconds[plan->servers_worth_having] * (1 - WORTHWHILE_GAIN) > best)
        plan->servers_worth_having++;
    if (plan->servers == UINT32_MAX)
        plan->servers = plan->servers_worth_having;
    plan->ring_seconds = predict_ring(scenario, WIRE_EXACT);
}

int plan_main(int argc, char **argv)
{
    struct model model;
    struct plan plan = {0};
    bool json = read_command_line(argc, argv, &plan, &model);
    work_out(&plan);
    (json ? plan_print_json : plan_print_text)(&plan);
    return 0;
}
