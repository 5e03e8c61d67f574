#include "tests/simulation/mishaps.h"

#include "common/control/timing.h"
#include "tests/simulation/hosts.h"
#include "tests/simulation/program/training.h"
#include "tests/simulation/world/control.h"
#include "tests/simulation/world/network.h"
#include "tests/simulation/world/rates.h"

/* Two outages in a row can add up to more than the timeout. */
static double calm_at;

static double part_of_timeout(void)
{
    return job.settings.timeout * (one_in(3) ? 0.999 : (1 + below(998)) / 1000.0);
}

static double beyond_timeout(void)
{
    return timing_longest_silence(job.settings.timeout, job.settings.heartbeat_interval) +
           1e-3 * any_magnitude(256, 8192);
}

static double last_for(double seconds)
{
    calm_at = now() + seconds + job.settings.timeout;
    return now() + seconds;
}

static void kill_host(struct host *host)
{
    host->is_struck = true;
    host_exit(host);
}

/* It wakes when it has been given up, and for a moment goes on as if nothing had happened. */
static void stop_host(struct host *host)
{
    host->is_struck = true;
    host->actor.frozen_until = now() + beyond_timeout();
}

static void hold_host_up(struct host *host)
{
    host->actor.frozen_until = now() + 1e-4 * any_magnitude(1, 4096);
}

static void drain_server(struct host *server)
{
    server->is_struck = true;
    if (server->member.state != MEMBER_JOINING)
        member_leave(&server->member, (Gs__Goodbye)GS__GOODBYE__INIT);
}

static void add_server(struct host *unused)
{
    (void)unused;
    host_add(true);
}

static void reset_data(struct host *unused)
{
    (void)unused;
    network_break(LINK_FAULT_CLOSED);
}

static void cut_briefly(struct host *host)
{
    host->is_struck |= host->is_server;
    host->cut_until = last_for(part_of_timeout());
}

static void cut_for_long(struct host *host)
{
    host->is_struck = true;
    host->cut_until = last_for(beyond_timeout());
}

static void cut_from_servers(struct host *worker)
{
    bool is_brief = one_in(2);
    worker->cut_from_servers_until = last_for(is_brief ? part_of_timeout() : 2 * beyond_timeout());
    job.may_drop_any_server |= !is_brief;
}

/* The kernel gives up on a connection whose buffers stay full. */
static void suspend_job(struct host *unused)
{
    (void)unused;
    for (uint32_t i = 0; i < job.host_count; i++) {
        if (job.hosts[i]->actor.frozen_until >= now())
            return; /* to freeze it for longer would put its events out of order */
    }
    if (job.daemon.actor.frozen_until >= now())
        return;
    job.last_progress = job.daemon.actor.frozen_until = job.world.frozen_until =
        last_for(2 * any_magnitude(1, 256));
    for (uint32_t i = 0; i < job.host_count; i++)
        job.hosts[i]->actor.frozen_until = job.world.frozen_until;
    network_break(LINK_FAULT_SILENT);
}

/* Measuring takes longer than most of these jobs last, so the scheduler is simply told. */
static void change_shares(struct host *unused)
{
    (void)unused;
    if (!job.in_charge->actor.gone && job.in_charge->actor.frozen_until < now())
        rates_shuffle(job.in_charge->scheduler);
}

/* The ranks compute for a while, so that the job lasts until its links are measured again. */
static void change_rate(struct host *host)
{
    host->rate = any_rate();
    job.computes_until = now() + below(6);
    rates_fall_behind(job.in_charge->scheduler);
}

/* An outage while the nodes look for its successor may keep them from meeting. */
static void kill_scheduler(struct host *host)
{
    job.may_drop_any_server = true;
    last_for(job.settings.timeout);
    kill_host(host);
}

static void stop_scheduler(struct host *host)
{
    job.may_drop_any_server = true;
    last_for(2 * beyond_timeout());
    stop_host(host);
}

static void add_worker(struct host *unused)
{
    (void)unused;
    host_add(false);
}

/* It may heal while the sides are still finding out. */
static void split(struct host *unused)
{
    (void)unused;
    if (now() < job.split_until)
        return;
    job.split_until = last_for(one_in(2) ? 8 * beyond_timeout()
                                         : part_of_timeout() + below(3) * job.settings.timeout);
    job.daemon.is_split_off = one_in(2);
    for (uint32_t i = 0; i < job.host_count; i++)
        job.hosts[i]->is_split_off = one_in(2);
}

enum victim {
    ANY_HOST,
    SERVER,
    WORKER,
    SCHEDULER, /* the daemon, or in an elastic job whoever is in charge */
};

enum trait {
    NEEDS_CALM = 1,
    IS_UNCLEAR = 2, /* it may look like a loss */
    IF_ELASTIC = 4,
};

static const struct mishap {
    const char *words;
    void (*strike)(struct host *host);
    enum victim victim;
    uint32_t rarity;
    unsigned traits;
} mishaps[] = {
    {"is killed", kill_host, SERVER, 1, 0},
    {"is stopped", stop_host, SERVER, 1, 0},
    {"is told to leave", drain_server, SERVER, 1, 0},
    {"is held up", hold_host_up, ANY_HOST, 2, NEEDS_CALM},
    {"sees the shares change", change_shares, ANY_HOST, 1, NEEDS_CALM},
    {"has another rate", change_rate, ANY_HOST, 1, 0},
    {"sees a server start", add_server, ANY_HOST, 2, 0},
    {"sees a data connection reset", reset_data, ANY_HOST, 1, 0},
    {"has its connection to the scheduler reset", control_reset, ANY_HOST, 1, NEEDS_CALM},
    {"is cut off for less than the timeout", cut_briefly, ANY_HOST, 1, NEEDS_CALM | IS_UNCLEAR},
    {"is cut off for longer than the timeout", cut_for_long, SERVER, 2, NEEDS_CALM},
    {"loses its paths to the servers", cut_from_servers, WORKER, 4, NEEDS_CALM | IS_UNCLEAR},
    {"is suspended with the whole job", suspend_job, ANY_HOST, 4, NEEDS_CALM | IS_UNCLEAR},
    {"is killed", kill_host, WORKER, 40, 0},
    {"is stopped", stop_host, WORKER, 40, IS_UNCLEAR},
    {"is killed", kill_scheduler, SCHEDULER, 2, NEEDS_CALM},
    {"is stopped", stop_scheduler, SCHEDULER, 4, NEEDS_CALM | IS_UNCLEAR},
    {"is killed", kill_host, WORKER, 1, IF_ELASTIC},
    {"is killed", kill_scheduler, SCHEDULER, 2, IF_ELASTIC},
    {"is stopped", stop_host, WORKER, 2, IF_ELASTIC | IS_UNCLEAR},
    {"is cut off for longer than the timeout", cut_for_long, WORKER, 2, IF_ELASTIC | IS_UNCLEAR},
    {"is told to leave", training_tell_to_leave, WORKER, 2, IF_ELASTIC},
    {"sees the network split", split, ANY_HOST, 1, IF_ELASTIC | IS_UNCLEAR},
    {"sees a worker start", add_worker, ANY_HOST, 1, IF_ELASTIC},
    {"sees a worker start", add_worker, WORKER, 1, IF_ELASTIC},
};

static bool may_strike(const struct mishap *mishap, const struct host *host)
{
    bool is_elastic = job.shape.min_workers > 0;
    bool is_wild = is_elastic && !job.shape.has_only_clear_losses;
    if (host->actor.gone || host->actor.frozen_until >= now() ||
        (mishap->traits & IF_ELASTIC && !is_elastic) ||
        (mishap->traits & IS_UNCLEAR && job.shape.has_only_clear_losses) ||
        (mishap->traits & NEEDS_CALM && now() < calm_at && !is_wild))
        return false;
    return mishap->victim == ANY_HOST || mishap->victim == SCHEDULER ||
           host->is_server == (mishap->victim == SERVER);
}

void mishaps_consider(void)
{
    static uint32_t events_to_go;
    if (!job.has_worked || job.shape.mishaps == 0)
        return;
    if (events_to_go == 0)
        events_to_go = any_magnitude(4, 2048);
    if (events_to_go > 1) {
        events_to_go--;
        return;
    }
    const struct mishap *mishap = &mishaps[below(COUNT_OF(mishaps))];
    struct host *host = job.hosts[below(job.host_count)];
    if (mishap->victim == SCHEDULER)
        host = job.shape.min_workers > 0 ? job.in_charge : &job.daemon;
    if (!may_strike(mishap, host) || !one_in(mishap->rarity))
        return;
    log_info("at %.6f s, %s %s", now(), host->name, mishap->words);
    mishap->strike(host);
    job.shape.mishaps--;
    events_to_go = 0;
}
