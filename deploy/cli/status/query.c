#include "deploy/cli/status/query.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <zmq.h>

#include "common/auth/refusal.h"
#include "common/base/clock.h"
#include "common/base/printable.h"
#include "proto/quotas.h"

static const char *address_of(const struct job_record *target)
{
    return strstr(target->endpoint, "://") + strlen("://");
}

static enum status ask(struct channel *channel, const struct job_record *target,
                       struct error *error)
{
    uint64_t token = 0;
    if (getrandom(&token, sizeof token, 0) < 0)
        return FAIL_ERRNO(error, "cannot get a random number");
    token |= 1; /* ZeroMQ reserves ids whose first byte is 0 */
    TRY(channel_open(channel, ZMQ_DEALER, target->endpoint, &target->secret, error));
    TRY(channel_monitor(
        channel, ZMQ_EVENT_CONNECT_RETRIED | ZMQ_EVENT_DISCONNECTED | HANDSHAKE_FAILURES, error));
    zmq_setsockopt(channel->socket, ZMQ_ROUTING_ID, &token, sizeof token);
    zmq_setsockopt(channel->socket, ZMQ_LINGER, &(int){0}, sizeof(int));
    if (zmq_connect(channel->socket, target->endpoint) != 0)
        return FAIL_ERRNO(error, "cannot connect to %s", address_of(target));
    struct packed packed = message_pack(EMPTY_ENVELOPE(LOOK, look));
    if (!packed.bytes)
        return FAIL_MEMORY(error, "a message");
    zmq_send(channel->socket, packed.bytes, packed.size, ZMQ_DONTWAIT);
    free(packed.bytes);
    return STATUS_OK;
}

static enum status explain(const struct channel *channel, const struct job_record *target,
                           struct channel_event event, struct error *error)
{
    const char *cause = NULL;
    if (event.kind & HANDSHAKE_FAILURES)
        cause = refusal_explain(channel->context, target->endpoint, channel->allows_ipv6,
                                target->secret.size > 0);
    if (cause)
        return FAIL(error, STATUS_SETTING,
                    "was refused by the scheduler at %s: %s; set GRADSUM_SECRET or "
                    "GRADSUM_SECRET_FILE as the job has it",
                    address_of(target), cause);
    return FAIL(error, STATUS_PEER, "found no scheduler at %s; is the job running?",
                address_of(target));
}

/* False for NaN. */
static bool is_within(double value, double least, double most)
{
    return value >= least && value <= most;
}

static bool accept_overview(const Gs__Envelope *envelope)
{
    if (!envelope || envelope->body_case != GS__ENVELOPE__BODY_OVERVIEW)
        return false;
    const Gs__Overview *overview = envelope->overview;
    uint64_t size =
        (uint64_t)overview->machine_count * overview->local_size + overview->server_count;
    if (overview->n_nodes != (overview->geometry ? size : 0) || overview->local_size == 0)
        return false;
    if (!is_within(overview->age, 0, UINT32_MAX))
        return false;
    make_printable(overview->waiting_for);
    for (size_t i = 0; i < overview->n_changes; i++)
        make_printable(overview->changes[i]->news);
    for (size_t i = 0; i < overview->n_nodes; i++) {
        const Gs__NodeStatus *node_status = overview->nodes[i];
        if (!node_status->node || !is_within(node_status->share, 0, 1))
            return false;
        make_printable(node_status->node->host);
        make_printable(node_status->node->address);
        if (node_status->activity)
            make_printable(node_status->activity->awaits);
    }
    return true;
}

static enum status refuse_answer(const Gs__Envelope *answer, const struct job_record *target,
                                 struct error *error)
{
    if (answer && answer->body_case == GS__ENVELOPE__BODY_END)
        return FAIL(error, STATUS_MISMATCH, "was refused by the scheduler at %s: %s",
                    address_of(target), answer->end->message);
    return FAIL(error, STATUS_MISMATCH, "got a strange answer from %s", address_of(target));
}

static enum status await_answer(struct channel *channel, const struct job_record *target,
                                bool may_move, Gs__Envelope **answer, struct error *error)
{
    const double timeout = STRANGER_SECONDS - 1;
    zmq_pollitem_t items[] = {{.socket = channel->socket, .events = ZMQ_POLLIN},
                              {.socket = channel->monitor, .events = ZMQ_POLLIN}};
    for (double deadline = clock_now() + timeout; clock_now() < deadline;) {
        zmq_poll(items, COUNT_OF(items), clock_ms_until(deadline));
        if (message_receive(channel->socket, NULL, answer)) {
            if (accept_overview(*answer) ||
                (may_move && *answer && (*answer)->body_case == GS__ENVELOPE__BODY_MOVED))
                return STATUS_OK;
            enum status status = refuse_answer(*answer, target, error);
            message_free(*answer);
            *answer = NULL;
            return status;
        }
        struct channel_event event;
        if (channel_next_event(channel, &event))
            return explain(channel, target, event, error);
    }
    return FAIL(error, STATUS_TIMEOUT, "got no answer from the scheduler at %s within %g s",
                address_of(target), timeout);
}

static enum status query_at(const struct job_record *target, bool may_move, Gs__Envelope **answer,
                            struct error *error)
{
    struct channel channel = {0};
    enum status status = ask(&channel, target, error);
    if (status == STATUS_OK)
        status = await_answer(&channel, target, may_move, answer, error);
    channel_close(&channel);
    return status;
}

/* This host may know of a deputy that has taken over, and a scheduler that was started again does.
 */
enum status query_job(const struct job_record *target, Gs__Envelope **answer, struct error *error)
{
    struct job_record moved = *target, deputy;
    if (registry_find_deputy(target->endpoint, &deputy)) {
        endpoint_for_tcp(moved.endpoint, deputy.deputy_address, deputy.deputy_port);
        if (query_at(&moved, false, answer, error) == STATUS_OK)
            return STATUS_OK;
    }
    TRY(query_at(target, true, answer, error));
    if ((*answer)->body_case != GS__ENVELOPE__BODY_MOVED)
        return STATUS_OK;
    endpoint_for_tcp(moved.endpoint, (*answer)->moved->address, (int)(*answer)->moved->port);
    message_free(*answer);
    *answer = NULL;
    return query_at(&moved, false, answer, error);
}
