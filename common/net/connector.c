#include "common/net/connector.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/descriptors.h"
#include "common/control/timing.h"
#include "common/net/attempt.h"
#include "common/net/socket.h"

enum {
    EAGER_TRIES = 10
};

/* A peer that has yet to hear of this epoch hangs up, and is called again after this long. */
static const double tick_seconds = 0.02;

/* A dial, with all its tries, or a socket that was accepted. */
struct call {
    struct attempt attempt;
    struct connector *connector;
    struct call *next, *previous;
    struct task task;
    bool is_outbound;
    double stage_began;

    struct countdown patience;
    unsigned tries;
    int last_errno;
    bool was_refused;
};

struct connector {
    struct connector_params params;
    const struct roster *roster; /* NULL between epochs */
    int listener;
    struct watch listener_watch;
    struct task accept;
    struct timer tick;
    struct call *calls; /* the newest first */
    size_t inbound_count, inbound_room;
};

static void drop(struct connector *connector, struct call *call)
{
    attempt_reset(&call->attempt);
    loop_cancel(connector->params.loop, &call->task);
    connector->inbound_count -= !call->is_outbound;
    if (call->next)
        call->next->previous = call->previous;
    *(connector->calls == call ? &connector->calls : &call->previous->next) = call->next;
    free(call);
}

static void give_up(struct call *call, struct error *error)
{
    struct route route = call->attempt.route;
    drop(call->connector, call);
    route.failed(&route, error);
}

static void describe_failure(const struct call *call, enum link_fault_kind kind,
                             struct error *error)
{
    const struct node *peer = &call->attempt.route.peer;
    const char *cause = call->last_errno == EKEYREJECTED
                            ? "what answers there lacks the job's secret"
                            : strerror(call->last_errno);
    error_set(error, STATUS_PEER, "cannot reach %s at %s port %d: %s", peer->label, peer->address,
              peer->port, cause);
    error->link_fault = (struct link_fault){kind, peer->index};
}

/* With errno set. */
static void note_broken(struct call *call)
{
    const struct route *route = &call->attempt.route;
    struct error error;
    call->last_errno = errno;
    call->stage_began = clock_now();
    bool is_refused = errno == ECONNREFUSED || errno == EKEYREJECTED || errno == EPROTO;
    attempt_reset(&call->attempt);
    if (!call->is_outbound) {
        drop(call->connector, call);
    } else if (is_refused && !call->was_refused) {
        call->was_refused = true;
        describe_failure(call, LINK_FAULT_REFUSED, &error);
        if (route->purpose == PURPOSE_TRIAL)
            give_up(call, &error);
        else
            route->failed(route, &error);
    }
}

static void ignore_trial(const struct route *route, struct conn *conn)
{
    (void)route, (void)conn;
}

/* A hello alone reserves nothing, so a stranger cannot keep a peer from its place. */
static bool admit(const struct connector *connector, struct attempt *attempt)
{
    const struct hello *hello = &attempt->greeting.heard.hello;
    const struct roster *roster = connector->roster;
    if (hello->magic != HELLO_MAGIC || hello->version != PROTOCOL_VERSION)
        return false;
    if (hello->purpose == PURPOSE_TRIAL) {
        attempt->route = (struct route){PURPOSE_TRIAL, .made = ignore_trial};
        return hello->job == connector->params.id;
    }
    bool is_for_this_node = hello->purpose == PURPOSE_GAUGE
                                ? hello->job == connector->params.id
                                : roster && hello->job == roster->job &&
                                      hello->epoch == roster->epoch && hello->to == roster->self &&
                                      hello->from < roster_worker_count(roster);
    return is_for_this_node &&
           connector->params.admit(connector->params.owner, hello, &attempt->route);
}

static void advance(struct task *task)
{
    struct call *call = CONTAINER_OF(task, struct call, task);
    struct attempt *attempt = &call->attempt;
    struct error error;
    enum attempt_stage stage = attempt->stage;
    enum attempt_news news = attempt_advance(attempt, &error);
    if (news == ATTEMPT_WAS_CALLED)
        news = admit(call->connector, attempt) && attempt_answer(attempt)
                   ? attempt_advance(attempt, &error)
                   : ATTEMPT_BROKE;
    if (news == ATTEMPT_SUCCEEDED)
        drop(call->connector, call);
    else if (news == ATTEMPT_FAILED)
        give_up(call, &error);
    else if (news == ATTEMPT_BROKE)
        note_broken(call);
    else if (stage != attempt->stage)
        call->stage_began = clock_now();
}

static void socket_ready(struct watch *watch, uint32_t events)
{
    (void)events;
    struct call *call = CONTAINER_OF(watch, struct call, attempt.watch);
    loop_post(call->connector->params.loop, &call->task);
}

static struct call *add_call(struct connector *connector, bool is_outbound)
{
    struct call *call = malloc(sizeof *call);
    if (!call)
        return NULL;
    *call = (struct call){
        .attempt = {&connector->params, .watch.ready = socket_ready},
        .connector = connector,
        .next = connector->calls,
        .task.run = advance,
        .is_outbound = is_outbound,
        .stage_began = clock_now(),
        .last_errno = ETIMEDOUT,
    };
    if (call->next)
        call->next->previous = call;
    connector->calls = call;
    connector->inbound_count += !is_outbound;
    timer_arm(&connector->tick, tick_seconds);
    return call;
}

static struct hello hello_for(const struct connector *connector, const struct route *route)
{
    const struct roster *roster = connector->roster;
    struct hello hello = {HELLO_MAGIC, PROTOCOL_VERSION, route->peer.id, .purpose = route->purpose};
    if (route->purpose == PURPOSE_TRIAL)
        return hello;
    hello.lane = (uint16_t)route->lane;
    hello.flags = route->transport ? HELLO_LEAVES_SOCKET : 0;
    if (route->purpose == PURPOSE_GAUGE)
        return hello;
    hello.job = roster->job;
    hello.epoch = roster->epoch;
    hello.from = roster->self;
    hello.to = route->peer.index;
    return hello;
}

/* A failure waits for the next tick, so that no owner is called back before it has returned. */
static void redial(struct call *call)
{
    attempt_reset(&call->attempt);
    call->tries++;
    call->stage_began = clock_now();
    if (attempt_dial(&call->attempt, hello_for(call->connector, &call->attempt.route)))
        return;
    call->last_errno = errno;
    attempt_reset(&call->attempt);
}

enum status connector_dial(struct connector *connector, const struct route *route,
                           struct error *error)
{
    struct call *call = add_call(connector, true);
    if (!call)
        return FAIL_MEMORY(error, "connections");
    call->attempt.route = *route;
    call->patience = countdown_start(route->patience);
    redial(call);
    return STATUS_OK;
}

static double seconds_in_stage(const struct call *call)
{
    double timeout = call->connector->params.settings->timeout;
    if (!call->is_outbound)
        return STRANGER_SECONDS;
    if (call->attempt.stage == ATTEMPT_IDLE)
        return call->tries < EAGER_TRIES ? 0 : timing_retry(timeout) / 2;
    return call->attempt.stage == ATTEMPT_CONNECTING ? timing_retry(timeout)
                                                     : timing_data_silence(timeout);
}

/* An owner that hears of a failure may dial, but new calls go before those that are left. */
static void tick(struct task *task)
{
    struct connector *connector = CONTAINER_OF(task, struct connector, tick.expired);
    double now = clock_now();
    for (struct call *call = connector->calls, *next; call; call = next) {
        next = call->next;
        struct error error;
        bool is_late = now - call->stage_began >= seconds_in_stage(call);
        if (call->is_outbound && countdown_is_over(&call->patience)) {
            describe_failure(call, LINK_FAULT_UNREACHABLE, &error);
            give_up(call, &error);
        } else if (is_late && call->is_outbound) {
            redial(call);
        } else if (is_late) {
            drop(connector, call);
        }
    }
    loop_post(connector->params.loop, &connector->accept);
    if (connector->calls)
        timer_arm(&connector->tick, tick_seconds);
}

/* The oldest that has said no hello, or else the oldest. */
static void evict(struct connector *connector)
{
    struct call *oldest = NULL, *oldest_silent = NULL;
    for (struct call *call = connector->calls; call; call = call->next) {
        oldest = call->is_outbound ? oldest : call;
        if (!call->is_outbound && !greeting_has_hello(&call->attempt.greeting))
            oldest_silent = call;
    }
    if (oldest)
        drop(connector, oldest_silent ? oldest_silent : oldest);
}

static void accept_some(struct task *task)
{
    struct connector *connector = CONTAINER_OF(task, struct connector, accept);
    for (int i = 0; i < MAX_DATA_STRANGERS; i++) {
        int fd = accept4(connector->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd < 0 && errno != EAGAIN)
            timer_arm(&connector->tick, tick_seconds);
        if (descriptor_mark_private(fd) < 0)
            return;
        if (connector->inbound_count >= connector->inbound_room + MAX_DATA_STRANGERS)
            evict(connector);
        struct call *call = add_call(connector, false);
        if (!call)
            close(fd);
        else if (attempt_accept(&call->attempt, fd))
            advance(&call->task);
        else
            drop(connector, call);
    }
    loop_post(connector->params.loop, task);
}

static void listener_ready(struct watch *watch, uint32_t events)
{
    (void)events;
    struct connector *connector = CONTAINER_OF(watch, struct connector, listener_watch);
    loop_post(connector->params.loop, &connector->accept);
}

enum status connector_open(const struct connector_params *params, const char *address, int *port,
                           struct connector **created, struct error *error)
{
    struct connector *connector = *created = malloc(sizeof *connector);
    if (!connector)
        return FAIL_MEMORY(error, "connections");
    *connector = (struct connector){
        .params = *params,
        .listener = -1,
        .listener_watch.ready = listener_ready,
        .accept.run = accept_some,
        .tick = {params->loop, .expired.run = tick},
        .inbound_room = (size_t)params->settings->machine_count,
    };
    TRY(socket_listen(address, port, &connector->listener, error));
    return loop_watch(params->loop, connector->listener, &connector->listener_watch, error);
}

enum status connector_begin_epoch(struct connector *connector, const struct roster *roster,
                                  size_t count, struct error *error)
{
    connector->roster = roster;
    connector->inbound_room = count + roster->machine_count;
    return descriptors_reserve(count + MAX_DATA_STRANGERS, error);
}

void connector_cancel(struct connector *connector, const void *owner)
{
    for (struct call *call = connector->calls, *next; call; call = next) {
        next = call->next;
        if (call->attempt.route.owner == owner)
            drop(connector, call);
    }
}

void connector_end_epoch(struct connector *connector)
{
    connector->roster = NULL;
    for (struct call *call = connector->calls, *next; call; call = next) {
        next = call->next;
        drop(connector, call);
    }
}

void connector_close(struct connector *connector)
{
    if (!connector)
        return;
    connector_end_epoch(connector);
    timer_cancel(&connector->tick);
    loop_cancel(connector->params.loop, &connector->accept);
    if (connector->listener >= 0)
        close(connector->listener);
    free(connector);
}
