#include "tests/simulation/run.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "scheduler/scheduler.h"
#include "tests/simulation/hosts.h"
#include "tests/simulation/mishaps.h"
#include "tests/simulation/program/workload.h"
#include "tests/simulation/world/control.h"

/* Far longer than the loss of a node holds a job up. */
static const double deadlock_seconds = 60;

static void read_settings(bool verbose)
{
    static char *const timeouts[] = {"GRADSUM_TIMEOUT=2", "GRADSUM_TIMEOUT=5",
                                     "GRADSUM_TIMEOUT=12"};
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
        timeouts[below(COUNT_OF(timeouts))],
        "GRADSUM_SECRET=lets further servers join",
        NULL,
    };
    struct error error;
    MUST(settings_read(&job.settings, ROLE_SCHEDULER, environment, &error));
}

static void tick(void *unused)
{
    struct error verdict;
    if (!job.scheduler_has_exited)
        scheduler_tick(job.scheduler, now());
    job.scheduler_has_exited |= scheduler_finished(job.scheduler, now(), &verdict);
    after(INTERRUPT_PERIOD, &job.world, tick, unused);
    if (now() - job.last_progress > deadlock_seconds) {
        workload_print_pending();
        fail("deadlock: no operation has finished for %g s", deadlock_seconds);
    }
}

/* What a host's main thread does when its life cycle has moved on. */
static void follow_host(struct host *host)
{
    if (!host->is_server)
        workload_follow(host);
    else if (host->member.has_ended && !host->actor.gone)
        host_exit(host);
}

static bool is_over(void)
{
    for (uint32_t rank = 0; job.scheduler_has_exited && rank < job.shape.workers; rank++) {
        const struct host *worker = job.hosts[rank];
        if (!worker->actor.gone && !worker->member.has_ended)
            return false;
    }
    return job.scheduler_has_exited;
}

/* Only the loss of a worker may end a job early, and all that can hear the scheduler must then name
 * it. */
static void judge(void)
{
    struct error verdict;
    scheduler_finished(job.scheduler, INFINITY, &verdict);
    bool is_explained = verdict.status == STATUS_OK;
    for (uint32_t rank = 0; rank < job.shape.workers; rank++) {
        const struct host *worker = job.hosts[rank];
        const struct error *own = &worker->member.verdict;
        bool may_differ = worker->is_struck ||
                          (verdict.status != STATUS_OK && strstr(own->message, "the scheduler"));
        is_explained |= worker->is_struck && strstr(verdict.message, worker->name);
        if (verdict.status == STATUS_OK && !workload_is_done(worker))
            fail("the job ended well before worker %u had its results", rank);
        if (!may_differ && (own->status != verdict.status ||
                            (own->status && strcmp(own->message, verdict.message) != 0)))
            fail("worker %u ended with another cause: %s", rank, own->message);
        if (!worker->actor.gone && !workload_is_idle(worker))
            fail("worker %u has an operation that outlives the job", rank);
    }
    if (!is_explained)
        fail("the job failed: %s", verdict.message);
    job.tally->lost_jobs += verdict.status != STATUS_OK;
    job.tally->epochs += job.epoch;
}

void run_job(struct shape shape, struct tally *tally, bool verbose)
{
    job = (struct job){.shape = shape,
                       .tally = tally,
                       .world.pace = 1e-6 * any_magnitude(2, 256),
                       .has_run = follow_host};
    read_settings(verbose);
    control_start_scheduler();
    tick(NULL);
    for (uint32_t i = 0; i < shape.workers + shape.servers; i++)
        host_add(i >= shape.workers);
    while (!is_over() && run_next_event())
        mishaps_consider();
    judge();
}
