#include "tests/simulation/hosts.h"

#include <stdio.h>

#include "tests/simulation/world/control.h"
#include "tests/simulation/world/rates.h"

/* Sizes are far below the limits of their variables, so they are set directly. */
static void choose_settings(struct host *host)
{
    struct settings *settings = &host->settings;
    const Gs__Geometry *geometry = &job.shape.geometry;
    bool shares_link = host->is_server && !job.shape.is_plain && one_in(6);
    *settings = job.settings;
    settings->machine = host->is_server ? SETTING_UNSET : (int)(host->index % job.shape.workers);
    settings->window_bytes = geometry->window_bytes;
    settings->chunk_bytes = geometry->chunk_bytes;
    settings->partition_bytes = geometry->partition_bytes;
    settings->credit = (int)geometry->credit;
    settings->lanes = (int)geometry->lanes_per_order;
    settings->engine_threads = job.shape.link_rate ? MAX_LANES : 1 + (int)below(3);
    snprintf(settings->link, sizeof settings->link, "%s",
             job.hosts[shares_link ? below(host->index) : host->index]->name);
}

void host_add(bool is_server)
{
    struct host *host = job.running = job.hosts[job.host_count] = allocate(sizeof *host);
    struct error error;
    host->index = job.host_count++;
    host->is_server = is_server;
    host->is_split_off = job.split_until > now() && one_in(2);
    host->turns = FIFO_OF(void *);
    host->actor.pace = job.shape.is_plain ? job.shape.pace : 1e-6 * any_magnitude(2, 256);
    host->rate = job.shape.is_plain || one_in(2) ? 1e7 : any_rate();
    snprintf(host->name, sizeof host->name, "host-%u.", host->index);
    choose_settings(host);
    MUST(is_server ? server_start(&host->server, &host->settings, &error)
                   : worker_start(&host->worker, &host->settings, &error));
}

void host_exit(struct host *host)
{
    host->actor.gone = true;
    if (host != &job.daemon)
        member_stop(&host->member);
    control_hang_up(host);
}
