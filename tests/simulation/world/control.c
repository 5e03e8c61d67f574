#include "tests/simulation/world/control.h"

#include <search.h>
#include <stdlib.h>

#include "common/control/timing.h"
#include "common/node/scheduler_connection.h"
#include "scheduler/scheduler.h"

struct scheduler_connection {
    uint64_t token; /* first, so that a token can stand for a connection in a search */
    struct scheduler_connection_hooks hooks;
    struct host *host;
    bool is_up;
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

static void connect_again(void *subject)
{
    struct scheduler_connection *connection = subject;
    struct host *host = connection->host;
    if (now() < host->cut_until) {
        after(timing_retry(job.settings.timeout), &host->actor, connect_again, connection);
    } else if (job.scheduler_has_exited) {
        connection->hooks.lost(connection->hooks.owner,
                               &(struct error){STATUS_PEER, .message = "the scheduler has exited"});
    } else {
        connection->is_up = true;
        job.tally->resumed_sessions += connection->generation > 0;
        connection->hooks.opened(connection->hooks.owner, "10.0.0.1");
    }
}

void control_reset(struct host *host)
{
    struct scheduler_connection *connection = host->control;
    if (!connection->is_up)
        return;
    connection->is_up = false;
    connection->generation++;
    after(1e-3 * any_magnitude(1, 128), &host->actor, connect_again, connection);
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
    if (now() < connection->host->cut_until)
        control_reset(connection->host);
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
    if (job.scheduler_has_exited)
        control_reset(connection->host);
    Gs__Envelope *envelope = land(subject);
    if (envelope)
        scheduler_receive(job.scheduler, connection->token, envelope, now());
}

static void reach_host(void *subject)
{
    struct scheduler_connection *connection = ((struct control_message *)subject)->connection;
    Gs__Envelope *envelope = land(subject);
    if (envelope)
        connection->hooks.heard(connection->hooks.owner, envelope);
}

static void watch_scheduler(const struct host *host, const Gs__Envelope *envelope)
{
    if (envelope->body_case == GS__ENVELOPE__BODY_STANDBY && envelope->standby->cause[0] &&
        !host->is_struck && !job.may_drop_any_server)
        fail("%s was dropped for nothing: %s", host->name, envelope->standby->cause);
    job.tally->closed_groups += envelope->body_case == GS__ENVELOPE__BODY_GROUP_CLOSED;
    if (envelope->body_case != GS__ENVELOPE__BODY_ROSTER || envelope->roster->epoch <= job.epoch)
        return;
    job.epoch = envelope->roster->epoch;
    job.tally->returned_servers += strstr(envelope->roster->news, "is back") != NULL;
    job.tally->new_shares += strstr(envelope->roster->news, "have changed") != NULL;
    job.tally->remeasured += strstr(envelope->roster->news, "now carries") != NULL;
    job.tally->healings += strstr(envelope->roster->news, "saw its connection to") != NULL;
}

static bool send_to_host(void *owner, uint64_t token, struct packed packed)
{
    (void)owner;
    struct scheduler_connection *connection =
        *(struct scheduler_connection **)tfind(&token, &connections, compare_tokens);
    struct host *host = connection->host;
    struct control_message *message = unpack(connection, packed);
    watch_scheduler(host, message->envelope);
    if (!connection->is_up)
        message->generation--;
    soon_in_order(&connection->from_scheduler, 0, &host->actor, reach_host, message);
    return connection->is_up && !host->actor.gone;
}

void control_start_scheduler(void)
{
    struct error error;
    MUST(scheduler_create(&job.settings, (struct outbox){send_to_host, NULL}, now(), &job.scheduler,
                          &error));
}

static void tick(void *subject)
{
    struct scheduler_connection *connection = subject;
    double next = connection->hooks.tick(connection->hooks.owner);
    if (isfinite(next))
        after(fmax(next - now(), 1e-9), &connection->host->actor, tick, connection);
}

enum status scheduler_connection_open(const struct scheduler_connection_params *params,
                                      struct scheduler_connection **created, struct error *error)
{
    struct host *host = job.running;
    host->control = *created = allocate(sizeof **created);
    **created = (struct scheduler_connection){params->token, params->hooks, .host = host};
    if (!tsearch(*created, &connections, compare_tokens))
        return FAIL_MEMORY(error, "a connection");
    soon(&host->actor, connect_again, *created);
    soon(&host->actor, tick, *created);
    return STATUS_OK;
}

void scheduler_connection_close(struct scheduler_connection *connection)
{
    (void)connection;
}

/* ZeroMQ may keep a message for the next connection, or may have lost it. */
bool scheduler_connection_send(struct scheduler_connection *connection, struct packed packed)
{
    if (connection->is_up || one_in(2))
        soon_in_order(&connection->to_scheduler, 0, &job.world, reach_scheduler,
                      unpack(connection, packed));
    return true;
}
