/* What gradsum plan says of a job whose machines are all like this one. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "deploy/cli/doctor/doctor.h"
#include "deploy/cli/plan/plan.h"
#include "deploy/cli/plan/rates.h"

enum {
    WORKERS_WITHOUT_JOB = 8
};

/* As it is printed, so that the printed command gives the same plan. */
static double rounded(double rate)
{
    char text[32];
    snprintf(text, sizeof text, "%.3g", fmax(rate / 1e9, 1e-3));
    return strtod(text, NULL) * 1e9;
}

static void print_command(struct visit *visit, const struct plan *plan)
{
    const struct hardware *hardware = &plan->scenario.hardware;
    char servers[32] = "";
    if (plan->servers != PLAN_UNSET)
        snprintf(servers, sizeof servers, " --servers %u", plan->servers);
    doctor_report(
        visit, NOTE,
        "the advice is that of `gradsum plan --workers %u%s --rate %.9ggbit --transport %s "
        "--gpus %u --cores %u --memory-gb-per-s %g --sum-gb-per-s %g --bytes 1G`",
        plan->workers, servers, (double)plan->rate * 8e-9, transport_names[hardware->uses_rdma],
        hardware->gpus, hardware->worker.cores, hardware->worker.memory_rate / 1e9,
        hardware->sum_rate / 1e9);
}

static void print_advice(struct visit *visit)
{
    const struct settings *settings = visit->settings;
    bool has_job = settings->machine_count > 1;
    struct plan plan = {
        .scenario = {usual_round_trip(visit->hardware.uses_rdma), .count = GIB / sizeof(float),
                     .path = {DTYPE_F32, .wire = WIRE_EXACT}, .hardware = visit->hardware},
        .rate = visit->rate,
        .workers = has_job ? (uint32_t)settings->machine_count : WORKERS_WITHOUT_JOB,
        .servers = has_job ? (uint32_t)settings->server_count : PLAN_UNSET,
        .mode = PLAN_UNSET,
    };
    for (uint32_t i = 0; i < plan.workers; i++)
        plan.rates[i] = plan.rate;
    plan_offer_servers(&plan);
    print_command(visit, &plan);
    plan_work_out(&plan);
    for (enum worker_share mode = WORKER_SHARE_CPU;
         mode <= (plan_has_choice(&plan) ? WORKER_SHARE_NCCL : WORKER_SHARE_CPU); mode++) {
        char text[PLAN_TEXT_SIZE];
        plan_describe_mode(&plan, mode, text, sizeof text);
        doctor_report(visit, NOTE, "on %u such workers, %s %s", plan.workers,
                      worker_share_names[mode], text);
    }
    const struct outcome *outcome = &plan.outcomes[plan.mode];
    double loss = outcome->seconds[plan.servers] / outcome->seconds[outcome->servers_worth_having];
    if (loss > 1 + WORTHWHILE_GAIN)
        doctor_report(visit, NOTE, "with DMLC_NUM_SERVER=%u it would be %.2g times as fast",
                      outcome->servers_worth_having, loss);
    doctor_report(visit, plan.advised == WORKER_SHARE_CPU ? FINE : NOTE, "%s", plan_advice(&plan));
}

void doctor_advise(struct visit *visit)
{
    struct hardware *hardware = &visit->hardware;
    struct error error;
    if (doctor_measure_host(hardware, &error) != STATUS_OK) {
        doctor_report(visit, NOTE, "its speed was not measured: %s", error.message);
        return;
    }
    hardware->worker.memory_rate = hardware->server.memory_rate =
        rounded(hardware->worker.memory_rate);
    hardware->sum_rate = rounded(hardware->sum_rate);
    hardware->copy_rate = USUAL_COPY_GB_PER_S * 1e9;
    doctor_report(visit, FINE, "one core sums %g GB/s, and with all %u, memory moves %g GB/s",
                  hardware->sum_rate / 1e9, hardware->worker.cores,
                  hardware->worker.memory_rate / 1e9);
    if (visit->rate > 0)
        print_advice(visit);
    else
        doctor_report(visit, NOTE, "its link does not say its rate; give --rate for advice");
}
