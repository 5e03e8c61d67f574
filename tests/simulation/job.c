#include "tests/simulation/job.h"

#include <stdio.h>
#include <string.h>

#include "scheduler/scheduler.h"
#include "tests/simulation/host.h"
#include "tests/simulation/mishaps.h"
#include "tests/simulation/program/workload.h"
#include "tests/simulation/world/control.h"

/* Far longer than the loss of a node holds a job up. */
static const double deadlock_seconds = 60;

struct job job;

void job_add_host(bool is_server)
{
    struct host *host = job.hosts[job.host_count] = allocate(sizeof *host);
    host->index = job.host_count++;
    host->is_server = is_server;
    host->actor.pace = 1e-6 * (job.shape.is_plain ? 50 : any_magnitude(2, 256));
    snprintf(host->name, sizeof host->name, "host-%u.", host->index);
    bool shares_link = is_server && !job.shape.is_plain && one_in(6);
    host->link = shares_link ? job.hosts[below(host->index)]->link : host->name;
    host_open(host);
    soon(&host->actor, control_join, host);
}

static void read_settings(bool verbose)
{
    char workers[32], servers[32];
    snprintf(workers, sizeof workers, "DMLC_NUM_WORKER=%u", job.shape.workers);
    snprintf(servers, sizeof servers, "DMLC_NUM_SERVER=%u", job.shape.servers);
    char *const environment[] = {
        workers,
        servers,
        verbose ? "BYTEPS_LOG_LEVEL=info" : "BYTEPS_LOG_LEVEL=error",
        "BYTEPS_LOG_HIDE_TIME=1",
        "BYTEPS_FORCE_DISTRIBUTED=1",
        "DMLC_PS_ROOT_URI=simulated",
        "DMLC_PS_ROOT_PORT=1",
        "GRADSUM_TIMEOUT=3",
        "GRADSUM_SECRET=lets further servers join",
        NULL,
    };
    struct error error;
    MUST(settings_read(&job.settings, ROLE_SCHEDULER, environment, &error));
}

static void tick(void *unused)
{
    scheduler_tick(job.scheduler, now());
    after(INTERRUPT_PERIOD, &job.world, tick, unused);
    if (now() - job.last_progress > deadlock_seconds) {
        workload_print_pending();
        fail("deadlock: no operation has finished for %g s", deadlock_seconds);
    }
}

static bool is_over(struct error *verdict)
{
    if (!scheduler_finished(job.scheduler, now(), verdict))
        return false;
    for (uint32_t rank = 0; rank < job.shape.workers; rank++) {
        const struct host *worker = job.hosts[rank];
        if (!worker->actor.gone && !(worker->has_verdict && workload_is_idle(worker)))
            return false;
    }
    return true;
}

/* Only the loss of a worker may end a job early, and all the others must then name it. */
static void judge(const struct error *verdict)
{
    bool is_explained = verdict->status == STATUS_OK;
    for (uint32_t rank = 0; rank < job.shape.workers; rank++) {
        const struct host *worker = job.hosts[rank];
        is_explained |= worker->is_struck && strstr(verdict->message, worker->name);
        if (verdict->status == STATUS_OK && !workload_is_done(worker))
            fail("the job ended well before worker %u had its results", rank);
        if (!worker->actor.gone && strcmp(worker->verdict.message, verdict->message) != 0)
            fail("worker %u ended with another cause: %s", rank, worker->verdict.message);
    }
    if (!is_explained)
        fail("the job failed: %s", verdict->message);
    job.tally->lost_jobs += verdict->status != STATUS_OK;
    job.tally->epochs += job.epoch;
}

void job_run(struct shape shape, struct tally *tally, bool verbose)
{
    job = (struct job){.shape = shape, .tally = tally, .world.pace = 1e-6 * any_magnitude(2, 256)};
    read_settings(verbose);
    control_start_scheduler();
    tick(NULL);
    for (uint32_t i = 0; i < shape.workers + shape.servers; i++)
        job_add_host(i >= shape.workers);

    struct error verdict;
    while (!is_over(&verdict) && run_next_event())
        mishaps_consider();
    judge(&verdict);
}
