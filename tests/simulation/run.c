#include "tests/simulation/run.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "scheduler/scheduler.h"
#include "tests/simulation/hosts.h"
#include "tests/simulation/mishaps.h"
#include "tests/simulation/program/training.h"
#include "tests/simulation/program/workload.h"
#include "tests/simulation/world/control.h"

/* Far longer than the loss of a node holds a job up. */
static const double deadlock_seconds = 150;

static void read_settings(bool verbose)
{
    static char *const timeouts[] = {"GRADSUM_TIMEOUT=2", "GRADSUM_TIMEOUT=5",
                                     "GRADSUM_TIMEOUT=12"};
    char workers[32], servers[32], least[32] = "";
    if (job.shape.min_workers > 0)
        snprintf(least, sizeof least, "GRADSUM_MIN_WORKERS=%u", job.shape.min_workers);
    snprintf(workers, sizeof workers, "DMLC_NUM_WORKER=%u", job.shape.workers);
    snprintf(servers, sizeof servers, "DMLC_NUM_SERVER=%u", job.shape.servers);
    char *const environment[] = {
        workers,
        servers,
        least,
        job.shape.min_workers > 0 ? "GRADSUM_JOIN_TIMEOUT=30" : "",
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

/* A deputy that is giving the job's verdict keeps its process alive. */
static void exit_if_ended(struct host *worker)
{
    bool lingers = worker->scheduler && !worker->scheduler_has_exited &&
                   !scheduler_may_be_succeeded(worker->scheduler);
    if (worker->member.has_ended && !worker->actor.gone && worker->actor.frozen_until < now() &&
        !lingers && one_in(2))
        host_exit(worker);
}

static void tick(void *unused)
{
    for (uint32_t i = 0; i < job.host_count; i++)
        exit_if_ended(job.hosts[i]);
    after(INTERRUPT_PERIOD, &job.world, tick, unused);
    if (now() - job.last_progress > deadlock_seconds) {
        if (job.shape.min_workers == 0)
            workload_print_pending();
        fail("deadlock: no operation has finished for %g s", deadlock_seconds);
    }
}

/* What a host's main thread does when its life cycle has moved on. */
static void follow_host(struct host *host)
{
    if (!host->is_server)
        (job.shape.min_workers > 0 ? training_follow : workload_follow)(host);
    else if (host->member.has_ended && !host->actor.gone)
        host_exit(host);
}

static bool is_over(void)
{
    bool is_over = job.daemon.scheduler_has_exited || job.daemon.actor.gone;
    for (uint32_t i = 0; is_over && i < job.host_count; i++)
        is_over =
            job.hosts[i]->actor.gone || job.hosts[i]->member.has_ended || job.hosts[i]->is_server;
    return is_over;
}

/* Where every loss is clear, a job that keeps enough of its first workers must finish. */
static void judge_training(void)
{
    uint32_t spared = 0, done = 0;
    const char *cause = "";
    bool lacked_quorum = false;
    for (uint32_t i = 0; i < job.host_count; i++) {
        const struct host *worker = job.hosts[i];
        const struct error *verdict = &worker->member.verdict;
        if (worker->is_server || worker->is_struck)
            continue;
        if (verdict->status == STATUS_OK && worker->worker.has_geometry &&
            !training_is_done(worker))
            fail("the job ended well before %s had taken all steps", worker->name);
        if (verdict->status != STATUS_OK && verdict->status != STATUS_PEER &&
            verdict->status != STATUS_TIMEOUT)
            fail("%s failed: %s", worker->name, verdict->message);
        lacked_quorum |= strstr(verdict->message, "within reach") != NULL;
        if (i >= job.shape.workers)
            continue;
        spared++;
        done += training_is_done(worker) && verdict->status == STATUS_OK;
        cause = verdict->status == STATUS_OK ? cause : verdict->message;
    }
    if (job.shape.has_only_clear_losses && spared >= job.shape.min_workers && done < spared)
        fail("the job failed: %s", cause);
    job.tally->quorums_lacked += lacked_quorum;
}

/* Once the daemon is lost, a further loss may leave the workers without a common verdict. A worker
 * that is still starting has no roster with which to look for a deputy. */
static void judge_after_takeover(void)
{
    for (uint32_t rank = 0; rank < job.shape.workers; rank++) {
        if (job.hosts[rank]->is_struck || !job.hosts[rank]->worker.has_geometry)
            return;
    }
    for (uint32_t rank = 0; rank < job.shape.workers; rank++) {
        const struct host *worker = job.hosts[rank];
        if (worker->member.verdict.status != STATUS_OK || !workload_is_done(worker))
            fail("the scheduler's loss has ended the job: %s", worker->member.verdict.message);
    }
}

/* Only the loss of a worker may end a job early, and all that can hear the scheduler must then name
 * it. */
static void judge(void)
{
    struct error verdict;
    scheduler_finished(job.daemon.scheduler, INFINITY, &verdict);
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
}

void run_job(struct shape shape, struct tally *tally, bool verbose)
{
    job = (struct job){.shape = shape,
                       .tally = tally,
                       .world.pace = 1e-6 * any_magnitude(2, 256),
                       .may_drop_any_server = shape.min_workers > 0,
                       .has_run = follow_host};
    read_settings(verbose);
    control_start_daemon();
    tick(NULL);
    for (uint32_t i = 0; i < shape.workers + shape.servers; i++)
        host_add(i >= shape.workers);
    while (!is_over() && run_next_event())
        mishaps_consider();
    (shape.min_workers > 0  ? judge_training
     : job.daemon.is_struck ? judge_after_takeover
                            : judge)();
    job.tally->epochs += job.epoch;
}
