#include "tests/simulation/mishaps.h"

#include "tests/simulation/host.h"
#include "tests/simulation/world/control.h"
#include "tests/simulation/world/network.h"

static void kill_host(struct host *host)
{
    host->is_struck = true;
    host_exit(host);
}

/* It wakes when it has been given up, and for a moment goes on as if nothing had happened. */
static void stop_host(struct host *host)
{
    host->is_struck = true;
    host->actor.frozen_until = now() + job.settings.timeout + 1e-3 * any_magnitude(16, 2048);
}

static void hold_host_up(struct host *host)
{
    host->actor.frozen_until = now() + 1e-4 * any_magnitude(1, 4096);
}

static void drain_server(struct host *server)
{
    server->is_struck = true;
    control_post(server, EMPTY_ENVELOPE(GOODBYE, goodbye));
}

static void add_server(struct host *unused)
{
    (void)unused;
    job_add_host(true);
}

static void break_connection(struct host *unused)
{
    (void)unused;
    network_break();
}

enum victim {
    ANY_HOST,
    SERVER,
    WORKER,
};

static const struct mishap {
    const char *words;
    void (*strike)(struct host *host);
    enum victim victim;
    uint32_t rarity;
} mishaps[] = {
    {"is killed", kill_host, SERVER, 1},
    {"is stopped", stop_host, SERVER, 1},
    {"is told to leave", drain_server, SERVER, 1},
    {"is held up", hold_host_up, ANY_HOST, 2},
    {"sees a server start", add_server, ANY_HOST, 1},
    {"sees a connection break", break_connection, ANY_HOST, 2},
    {"is killed", kill_host, WORKER, 40},
    {"is stopped", stop_host, WORKER, 40},
};

void mishaps_consider(void)
{
    static uint32_t events_to_go;
    if (job.epoch == 0 || job.shape.mishaps == 0)
        return;
    if (events_to_go == 0)
        events_to_go = any_magnitude(4, 2048);
    if (events_to_go > 1) {
        events_to_go--;
        return;
    }
    const struct mishap *mishap = &mishaps[below(COUNT_OF(mishaps))];
    struct host *host = job.hosts[below(job.host_count)];
    bool is_awake = !host->actor.gone && host->actor.frozen_until < now();
    bool fits = mishap->victim == ANY_HOST || host->is_server == (mishap->victim == SERVER);
    if (!is_awake || !fits || !one_in(mishap->rarity))
        return;
    log_info("at %.6f s, %s %s", now(), host->name, mishap->words);
    mishap->strike(host);
    job.shape.mishaps--;
    events_to_go = 0;
}
