#include "tests/simulation/world/control.h"

#include <search.h>
#include <stdlib.h>

#include "common/base/thread.h"
#include "common/control/timing.h"
#include "common/node/scheduler_connection.h"
#include "scheduler/scheduler.h"

struct scheduler_connection {
    uint64_t token; /* first, so that a token can stand for a connection in a search */
    struct scheduler_connection_hooks hooks;
    struct host *host, *callee;
    bool is_up, is_closed, was_listening;
    uint32_t generation;
    struct sequence to_scheduler, from_scheduler;
};

struct control_message {
    struct scheduler_connection *connection;
    uint32_t generation;
    Gs__Envelope *envelope;
};

static void *connections;

static int compare_tokens(const void *one, const void *other)
{
    return memcmp(one, other, sizeof(uint64_t));
}

static void connect_again(void *subject);

static void reset(void *subject)
{
    struct scheduler_connection *connection = subject;
    if (!connection->is_up)
        return;
    connection->is_up = false;
    connection->generation++;
    after(1e-3 * any_magnitude(1, 128), &connection->host->actor, connect_again, connection);
}

static bool is_cut(const struct scheduler_connection *connection)
{
    return now() < path_cut_until(connection->host, connection->callee);
}

static bool has_exited(const struct host *callee)
{
    return callee->actor.gone || callee->scheduler_has_exited;
}

static bool send_to_host(void *owner, uint64_t token, struct packed packed);

static void tick_scheduler(void *subject)
{
    struct host *host = subject;
    struct error verdict;
    scheduler_tick(host->scheduler, now());
    if ((host->scheduler_has_exited = scheduler_finished(host->scheduler, now(), &verdict)))
        control_hang_up(host);
    else
        after(INTERRUPT_PERIOD, &host->actor, tick_scheduler, host);
}

static Gs__Envelope *recall(void *member, bool *is_agreed)
{
    return member_recall(member, is_agreed);
}

static void start_scheduler(struct host *host)
{
    struct error error;
    MUST(scheduler_create(&job.settings, (struct outbox){send_to_host, host}, now(),
                          &host->scheduler, &error));
    if (host != &job.daemon)
        scheduler_deputize(host->scheduler,
                           (struct own_worker){host->member.joiner.id, recall, &host->member});
    after(0, &host->actor, tick_scheduler, host);
}

static void connect_again(void *subject)
{
    struct scheduler_connection *connection = subject;
    struct host *host = connection->host, *callee = connection->callee;
    if (connection->is_closed)
        return;
    if (!is_cut(connection) && has_exited(callee) && connection->was_listening) {
        connection->hooks.lost(connection->hooks.owner,
                               &(struct error){STATUS_PEER, .message = "the scheduler has exited"});
    } else if (is_cut(connection) || has_exited(callee) || now() < callee->actor.frozen_until) {
        after(timing_retry(job.settings.timeout), &host->actor, connect_again, connection);
    } else {
        if (!callee->scheduler)
            start_scheduler(callee);
        connection->is_up = connection->was_listening = true;
        job.tally->resumed_sessions += connection->generation > 0;
        connection->hooks.opened(connection->hooks.owner, "10.0.0.1");
    }
}

void control_hang_up(const struct host *host)
{
    for (uint32_t i = 0; i < job.host_count; i++) {
        if (job.hosts[i]->control->callee == host)
            soon_in_order(&job.hosts[i]->control->from_scheduler, 0, &job.hosts[i]->actor, reset,
                          job.hosts[i]->control);
    }
}

void control_reset(struct host *host)
{
    reset(host->control);
}

static struct control_message *unpack(struct scheduler_connection *connection, struct packed packed)
{
    struct control_message *message = allocate(sizeof *message);
    *message = (struct control_message){connection, connection->generation,
                                        gs__envelope__unpack(NULL, packed.size, packed.bytes)};
    if (!message->envelope)
        fail("a control message is malformed");
    /* Heartbeats and measuring follow the time alone, and a few faults race with the end of any
     * job. */
    Gs__Envelope__BodyCase kind = message->envelope->body_case;
    job.tally->scheduler_messages +=
        kind != GS__ENVELOPE__BODY_HEARTBEAT && kind != GS__ENVELOPE__BODY_PACE &&
        kind != GS__ENVELOPE__BODY_GAUGE && kind != GS__ENVELOPE__BODY_READING &&
        kind != GS__ENVELOPE__BODY_LINK_FAULT;
    return message;
}

/* Takes the message, and gives its envelope unless it is lost. */
static Gs__Envelope *land(struct control_message *message)
{
    struct scheduler_connection *connection = message->connection;
    Gs__Envelope *envelope = message->envelope;
    if (is_cut(connection))
        reset(connection);
    if (!connection->is_up || message->generation != connection->generation) {
        message_free(envelope);
        envelope = NULL;
    }
    free(message);
    return envelope;
}

static void reach_scheduler(void *subject)
{
    struct scheduler_connection *connection = ((struct control_message *)subject)->connection;
    if (connection->callee->scheduler_has_exited) {
        message_free(((struct control_message *)subject)->envelope);
        return;
    }
    Gs__Envelope *envelope = land(subject);
    if (envelope)
        scheduler_receive(connection->callee->scheduler, connection->token, envelope, now());
}

static void reach_host(void *subject)
{
    struct scheduler_connection *connection = ((struct control_message *)subject)->connection;
    Gs__Envelope *envelope = land(subject);
    if (envelope)
        connection->hooks.heard(connection->hooks.owner, envelope);
}

static void watch_scheduler(struct host *sender, const struct host *host,
                            const Gs__Envelope *envelope)
{
    if (envelope->body_case == GS__ENVELOPE__BODY_STANDBY && envelope->standby->cause[0] &&
        !host->is_struck && !job.may_drop_any_server)
        fail("%s was dropped for nothing: %s", host->name, envelope->standby->cause);
    job.tally->closed_groups += envelope->body_case == GS__ENVELOPE__BODY_GROUP_CLOSED;
    if (envelope->body_case != GS__ENVELOPE__BODY_ROSTER || envelope->roster->epoch <= job.epoch)
        return;
    job.epoch = envelope->roster->epoch;
    job.in_charge = sender;
    job.tally->takeovers += strstr(envelope->roster->news, "has taken over") != NULL;
    job.tally->returned_servers += strstr(envelope->roster->news, "is back") != NULL;
    job.tally->new_shares += strstr(envelope->roster->news, "have changed") != NULL;
    job.tally->remeasured += strstr(envelope->roster->news, "now carries") != NULL;
    job.tally->healings += strstr(envelope->roster->news, "saw its connection to") != NULL;
}

static bool send_to_host(void *owner, uint64_t token, struct packed packed)
{
    struct scheduler_connection *connection =
        *(struct scheduler_connection **)tfind(&token, &connections, compare_tokens);
    struct host *host = connection->host;
    struct control_message *message = unpack(connection, packed);
    watch_scheduler(owner, host, message->envelope);
    if (!connection->is_up)
        message->generation--;
    soon_in_order(&connection->from_scheduler, 0, &host->actor, reach_host, message);
    return connection->is_up && !host->actor.gone;
}

void control_start_daemon(void)
{
    job.daemon = (struct host){.actor.pace = job.world.pace, .name = "the scheduler"};
    start_scheduler(job.in_charge = &job.daemon);
}

static void tick(void *subject)
{
    struct scheduler_connection *connection = subject;
    double next =
        connection->is_closed ? INFINITY : connection->hooks.tick(connection->hooks.owner);
    if (isfinite(next))
        after(fmax(next - now(), 1e-9), &connection->host->actor, tick, connection);
}

enum status scheduler_connection_open(const struct scheduler_connection_params *params,
                                      struct scheduler_connection **created, struct error *error)
{
    struct host *host = job.running;
    host->control = *created = allocate(sizeof **created);
    **created = (struct scheduler_connection){
        params->token, params->hooks, host,
        .callee = params->port == 1 ? &job.daemon : job.hosts[params->port - 2],
        .was_listening = params->was_listening};
    if (!tsearch(*created, &connections, compare_tokens))
        return FAIL_MEMORY(error, "a connection");
    soon(&host->actor, connect_again, *created);
    soon(&host->actor, tick, *created);
    return STATUS_OK;
}

void scheduler_connection_close(struct scheduler_connection *connection, bool lingers)
{
    (void)lingers;
    if (!connection)
        return;
    connection->is_closed = true;
    connection->is_up = false;
}

/* The daemon's port is 1, and a deputy's is 2 more than its host's index. */
enum status scheduler_connection_listen(const char *address, int *port, int *fd,
                                        struct error *error)
{
    (void)address, (void)error;
    *port = (int)job.running->index + 2;
    *fd = -1;
    return STATUS_OK;
}

/* ZeroMQ may keep a message for the next connection, or may have lost it. */
bool scheduler_connection_send(struct scheduler_connection *connection, struct packed packed)
{
    if (connection->is_up || one_in(2))
        soon_in_order(&connection->to_scheduler, 0, &connection->callee->actor, reach_scheduler,
                      unpack(connection, packed));
    return true;
}
