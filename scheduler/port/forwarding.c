#include "scheduler/port/forwarding.h"

#include <stdlib.h>
#include <sys/random.h>
#include <zmq.h>

#include "common/control/timing.h"

static const double beacon_period = 0.25;

static enum status aim(struct channel *channel, const struct settings *settings,
                       struct error *error)
{
    char endpoint[ENDPOINT_SIZE];
    uint64_t token = 0;
    endpoint_for_tcp(endpoint, settings->scheduler_host, settings->scheduler_port);
    TRY(channel_open(channel, ZMQ_DEALER, endpoint, &settings->secret, error));
    if (getrandom(&token, sizeof token, 0) < 0)
        return FAIL_ERRNO(error, "cannot get a random number");
    token |= 1; /* ZeroMQ reserves ids whose first byte is 0 */
    zmq_setsockopt(channel->socket, ZMQ_ROUTING_ID, &token, sizeof token);
    zmq_setsockopt(channel->socket, ZMQ_IMMEDIATE, &(int){1}, sizeof(int));
    channel_limit_waits(channel, settings->timeout);
    return zmq_connect(channel->socket, endpoint) == 0
               ? STATUS_OK
               : FAIL_ERRNO(error, "cannot connect to %s", endpoint);
}

void beacon_send(struct beacon *beacon, const struct settings *settings, Gs__Moved *moved,
                 double now)
{
    struct error ignored;
    if (settings->secret.size == 0 || (now < beacon->next_at && !moved->end))
        return;
    beacon->next_at = now + beacon_period;
    if (!beacon->channel.socket && aim(&beacon->channel, settings, &ignored) != STATUS_OK) {
        channel_close(&beacon->channel);
        return;
    }
    struct packed packed = message_pack(ENVELOPE(MOVED, moved, moved));
    if (packed.bytes)
        zmq_send(beacon->channel.socket, packed.bytes, packed.size, ZMQ_DONTWAIT);
    free(packed.bytes);
}

void forwarder_follow(struct forwarder *forwarder, Gs__Envelope *move, double now)
{
    if (!forwarder->move)
        log_warning("the job is running already, with its scheduler at %.100s:%u; sending whoever "
                    "comes there",
                    move->moved->address, move->moved->port);
    message_free(forwarder->move);
    *forwarder = (struct forwarder){move, now};
}

bool forwarder_answer(struct forwarder *forwarder, struct outbox outbox, uint64_t token,
                      const Gs__Envelope *envelope)
{
    bool is_join = envelope->body_case == GS__ENVELOPE__BODY_JOIN;
    if (is_join && !envelope->join->is_server && !forwarder->move->moved->is_elastic) {
        forwarder_stop(forwarder);
        return false;
    }
    if (is_join || envelope->body_case == GS__ENVELOPE__BODY_LOOK ||
        envelope->body_case == GS__ENVELOPE__BODY_HEARTBEAT)
        outbox_send(outbox, token, forwarder->move);
    return true;
}

/* A deputy's loss takes a timeout to notice, and its successor may wait as long for the workers. */
bool forwarder_is_finished(const struct forwarder *forwarder, const struct settings *settings,
                           double now, struct error *verdict)
{
    const Gs__End *end = forwarder->move->moved->end;
    if (end)
        error_set(verdict, message_status(end->status), "%s", end->message);
    else
        error_set(verdict, STATUS_PEER, "the worker that had taken over as the scheduler was lost");
    return end || now - forwarder->heard_at >
                      3 * timing_longest_silence(settings->timeout, settings->heartbeat_interval);
}

void forwarder_stop(struct forwarder *forwarder)
{
    message_free(forwarder->move);
    forwarder->move = NULL;
}
