/* In place of connector.c and sockets. A host's port is 1 more than its index. */
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/control/timing.h"
#include "tests/simulation/world/links.h"
#include "tests/simulation/world/network.h"

static const double redial_seconds = 0.02;

struct connector {
    struct connector_params params;
    struct host *host;
    const struct roster *roster;
    struct dial *dials;
};

struct dial {
    struct dial *older;
    struct connector *connector;
    uint32_t generation;
    struct route route;
    struct countdown patience;
    bool was_refused;
    struct conn *conn;
};

enum status connector_open(const struct connector_params *params, const char *address, int *port,
                           struct connector **created, struct error *error)
{
    (void)address, (void)error;
    job.running->connector = *created = allocate(sizeof **created);
    **created = (struct connector){*params, .host = job.running};
    *port = (int)job.running->index + 1;
    return STATUS_OK;
}

void connector_close(struct connector *connector)
{
    (void)connector;
}

enum status connector_begin_epoch(struct connector *connector, const struct roster *roster,
                                  size_t count, struct error *error)
{
    (void)count, (void)error;
    connector->roster = roster;
    return STATUS_OK;
}

void connector_end_epoch(struct connector *connector)
{
    connector->roster = NULL;
    connector->host->generation++;
}

void connector_cancel(struct connector *connector, const void *owner)
{
    for (struct dial *dial = connector->dials; dial; dial = dial->older)
        dial->generation -= dial->route.owner == owner;
}

static void forget(struct dial *dial)
{
    struct dial **link = &dial->connector->dials;
    while (*link != dial)
        link = &(*link)->older;
    *link = dial->older;
    free(dial);
}

static bool is_cancelled(const struct dial *dial)
{
    return dial->generation != dial->connector->host->generation ||
           dial->connector->host->member.state == MEMBER_ENDED;
}

static void report(const struct dial *dial, enum link_fault_kind kind)
{
    struct error error;
    error_set(&error, STATUS_PEER, "cannot reach %s", dial->route.peer.label);
    error.link_fault = (struct link_fault){kind, dial->route.peer.index};
    dial->route.failed(&dial->route, &error);
}

/* The callee has its end a moment before the caller does. */
static void complete(void *subject)
{
    struct dial *dial = subject;
    if (!is_cancelled(dial))
        dial->route.made(&dial->route, dial->conn);
    else if (dial->conn)
        dial->conn->ops->destroy(dial->conn);
    forget(dial);
}

static bool is_admitted(struct dial *dial, struct host *callee)
{
    const struct connector *caller = dial->connector, *listener = callee->connector;
    if (dial->route.purpose == PURPOSE_TRIAL)
        return true;
    struct hello hello = {.purpose = dial->route.purpose,
                          .lane = (uint16_t)dial->route.lane,
                          .from = caller->roster->self};
    struct route route;
    if (hello.purpose != PURPOSE_GAUGE &&
        (!listener->roster || listener->roster->epoch != caller->roster->epoch ||
         listener->roster->job != caller->roster->job))
        return false;
    if (!listener->params.admit(listener->params.owner, &hello, &route))
        fail("%s hung up on %s", callee->name, caller->host->name);
    struct conn *conns[2];
    (job.shape.link_rate ? timed_links_join
                         : network_join)((struct host *[]){caller->host, callee},
                                         (const struct route *[]){&dial->route, &route}, conns);
    dial->conn = conns[0];
    route.made(&route, conns[1]);
    return true;
}

static void try_dial(void *subject)
{
    struct dial *dial = subject;
    struct host *caller = dial->connector->host, *callee = job.hosts[dial->route.peer.port - 1];
    bool has_path = now() >= path_cut_until(caller, callee);
    bool is_refused = has_path && callee->actor.gone;
    bool listens = has_path && !callee->actor.gone && callee->actor.frozen_until <= now() &&
                   callee->member.state != MEMBER_ENDED;
    if (is_cancelled(dial)) {
        forget(dial);
    } else if (listens && is_admitted(dial, callee)) {
        soon(&caller->actor, complete, dial);
    } else if (countdown_is_over(&dial->patience) ||
               (is_refused && dial->route.purpose == PURPOSE_TRIAL)) {
        report(dial,
               is_refused && !dial->was_refused ? LINK_FAULT_REFUSED : LINK_FAULT_UNREACHABLE);
        forget(dial);
    } else {
        if (is_refused && !dial->was_refused)
            report(dial, LINK_FAULT_REFUSED);
        dial->was_refused |= is_refused;
        after(has_path ? redial_seconds : timing_retry(job.settings.timeout), &caller->actor,
              try_dial, dial);
    }
}

enum status connector_dial(struct connector *connector, const struct route *route,
                           struct error *error)
{
    (void)error;
    struct dial *dial = allocate(sizeof *dial);
    *dial = (struct dial){connector->dials, connector, connector->host->generation, *route,
                          .patience = countdown_start(route->patience)};
    connector->dials = dial;
    soon(&connector->host->actor, try_dial, dial);
    return STATUS_OK;
}
