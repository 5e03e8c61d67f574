#include "scheduler/scheduler.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "scheduler/geometry.h"
#include "scheduler/membership.h"
#include "scheduler/shares.h"
#include "scheduler/tensors.h"

static const double notice_period = 30;

/* How long the verdict is kept for nodes that have not confirmed it, or have not even joined. A
 * lost node never confirms it, and the job's next attempt may be waiting for the port. */
static const double farewell_seconds = 3;
static const double brief_farewell_seconds = 0.5;

enum phase {
    PHASE_ASSEMBLING,
    PHASE_MEASURING,
    PHASE_RUNNING,
    PHASE_ENDED,
};

struct scheduler {
    const struct settings *settings;
    struct postman postman;
    enum phase phase;
    double started_at;
    double next_notice;
    double last_tick;
    double awake_since;

    struct membership membership;
    struct tensors tensors;
    uint32_t epoch;
    struct measurement measurement;
    uint32_t ready_count;

    Gs__Leaving least_submitted;
    uint32_t leaving_count;
    uint32_t goodbye_count;

    struct error verdict;
    double farewell_deadline;
    bool awaits_latecomers;
    uint32_t heard_end_count;
};

static void send_to(struct scheduler *scheduler, uint64_t token, const Gs__Envelope *envelope)
{
    struct packed packed = message_pack(envelope);
    if (packed.bytes)
        scheduler->postman.send(scheduler->postman.owner, token, packed);
    free(packed.bytes);
}

static void send_to_all(struct scheduler *scheduler, const Gs__Envelope *envelope)
{
    struct packed packed = message_pack(envelope);
    for (struct peer *peer = scheduler->membership.newest; packed.bytes && peer; peer = peer->older)
        scheduler->postman.send(scheduler->postman.owner, peer->token, packed);
    free(packed.bytes);
}

static void send_end(struct scheduler *scheduler, uint64_t token, const struct error *verdict)
{
    Gs__End end = GS__END__INIT;
    end.status = verdict->status;
    end.message = (char *)verdict->message;
    send_to(scheduler, token, ENVELOPE(END, end, &end));
}

void scheduler_end(struct scheduler *scheduler, const struct error *verdict, double now)
{
    if (scheduler->phase == PHASE_ENDED)
        return;
    bool assembled = scheduler->phase != PHASE_ASSEMBLING;
    bool brief = assembled && verdict->status != STATUS_OK;
    scheduler->farewell_deadline = now + (brief ? brief_farewell_seconds : farewell_seconds);
    scheduler->awaits_latecomers = !assembled && verdict->status != STATUS_ABORTED;
    scheduler->phase = PHASE_ENDED;
    scheduler->verdict = *verdict;
    for (struct peer *peer = scheduler->membership.newest; peer; peer = peer->older)
        send_end(scheduler, peer->token, verdict);
}

static enum status publish_roster(struct scheduler *scheduler, struct error *error)
{
    const struct membership *membership = &scheduler->membership;
    Gs__Geometry geometry = GS__GEOMETRY__INIT;
    Gs__Roster roster = GS__ROSTER__INIT;
    roster.job = membership->nodes[0]->token;
    roster.epoch = ++scheduler->epoch;
    roster.machine_count = membership->machine_count;
    roster.local_size = membership->local_size;
    roster.geometry = &geometry;
    roster.n_nodes = membership_size(membership);
    roster.nodes = calloc(roster.n_nodes, sizeof *roster.nodes);
    roster.n_weights = membership->machine_count + membership->server_count;
    roster.weights = calloc(roster.n_weights, sizeof *roster.weights);

    enum status status = roster.nodes && roster.weights
                             ? shares_assign(membership, roster.weights, error)
                             : FAIL_MEMORY(error, "the roster");
    if (status == STATUS_OK) {
        for (size_t i = 0; i < roster.n_nodes; i++) {
            roster.nodes[i] = membership->nodes[i]->join->node;
            roster.nodes[i]->memory_group = membership_memory_group(membership, (uint32_t)i);
        }
        struct layout layout = membership_layout(membership, roster.weights);
        bool measured = scheduler->phase == PHASE_MEASURING;
        geometry_choose(&layout, &membership->wishes, measured ? &scheduler->measurement : NULL,
                        &geometry);
        scheduler->phase = geometry.stripes ? PHASE_RUNNING : PHASE_MEASURING;
        send_to_all(scheduler, ENVELOPE(ROSTER, roster, &roster));
    }
    free(roster.nodes);
    free(roster.weights);
    return status;
}

static void send_heartbeat(struct scheduler *scheduler, uint64_t token)
{
    char missing[MISSING_SIZE] = "";
    if (scheduler->phase == PHASE_ASSEMBLING)
        membership_describe_missing(&scheduler->membership, missing);
    Gs__Heartbeat heartbeat = GS__HEARTBEAT__INIT;
    heartbeat.waiting_for = missing;
    send_to(scheduler, token, ENVELOPE(HEARTBEAT, heartbeat, &heartbeat));
}

/* Before the job has assembled nobody can tell which of two conflicting nodes is wrong, so a
 * conflict ends it. Afterwards it is the newcomer, and only that one is turned away. */
static void receive_join(struct scheduler *scheduler, uint64_t token, Gs__Envelope *envelope,
                         double now)
{
    struct error error;
    if (scheduler->phase == PHASE_ENDED) {
        /* Unless it was awaited, the newcomer belongs to the next job, and will try again. */
        if (scheduler->awaits_latecomers)
            send_end(scheduler, token, &scheduler->verdict);
        message_free(envelope);
        return;
    }
    if (membership_admit(&scheduler->membership, token, envelope, now, &error) != STATUS_OK) {
        if (scheduler->phase == PHASE_ASSEMBLING)
            scheduler_end(scheduler, &error, now);
        else
            log_warning("turned a node away: %s", error.message);
        send_end(scheduler, token, &error);
        message_free(envelope);
        return;
    }
    send_heartbeat(scheduler, token);
    if (scheduler->membership.peer_count == membership_size(&scheduler->membership) &&
        (membership_check_addresses(&scheduler->membership, &error) != STATUS_OK ||
         publish_roster(scheduler, &error) != STATUS_OK))
        scheduler_end(scheduler, &error, now);
}

static enum status receive_ready(struct scheduler *scheduler, struct peer *peer,
                                 const Gs__Ready *ready, struct error *error)
{
    if (scheduler->phase != PHASE_MEASURING || peer->ready)
        return STATUS_OK;
    peer->ready = true;
    if (ready->bytes_per_second > 0) {
        struct measurement *measurement = &scheduler->measurement;
        measurement->bytes_per_second =
            fmin(measurement->bytes_per_second, ready->bytes_per_second);
        measurement->round_trip = fmax(measurement->round_trip, ready->round_trip);
    }
    if (++scheduler->ready_count < scheduler->membership.peer_count)
        return STATUS_OK;
    return publish_roster(scheduler, error);
}

static enum status receive_declare(struct scheduler *scheduler, const struct peer *peer,
                                   const Gs__Declare *declare, struct error *error)
{
    Gs__TensorId answer = GS__TENSOR_ID__INIT;
    TRY(tensors_declare(&scheduler->tensors, peer->label, declare, &answer, error));
    send_to(scheduler, peer->token, ENVELOPE(TENSOR_ID, tensor_id, &answer));
    return STATUS_OK;
}

/* Workers check their own counts against each one that is passed on; equal counts add nothing. */
static enum status receive_leaving(struct scheduler *scheduler, const Gs__Envelope *envelope,
                                   struct error *error)
{
    const Gs__Leaving *leaving = envelope->leaving;
    Gs__Leaving *least = &scheduler->least_submitted;
    if (scheduler->leaving_count++ == 0 || leaving->collectives < least->collectives ||
        leaving->push_pulls < least->push_pulls) {
        least->collectives = leaving->collectives;
        least->push_pulls = leaving->push_pulls;
        send_to_all(scheduler, envelope);
    }
    uint32_t worker_count = scheduler->membership.machine_count * scheduler->membership.local_size;
    if (scheduler->leaving_count < worker_count)
        return STATUS_OK;
    return tensors_check_shared(&scheduler->tensors, worker_count, error);
}

static void receive_goodbye(struct scheduler *scheduler, struct peer *peer, double now)
{
    const struct membership *membership = &scheduler->membership;
    if (peer->said_goodbye || peer->join->is_server)
        return;
    peer->said_goodbye = true;
    if (++scheduler->goodbye_count == membership->machine_count * membership->local_size)
        scheduler_end(scheduler, &(struct error){STATUS_OK, ""}, now);
}

/* Connections of an earlier epoch close as their owners move on, which is no fault. */
static enum status receive_fault(const struct scheduler *scheduler, const Gs__Fault *fault,
                                 struct error *error)
{
    if (fault->epoch != 0 && fault->epoch != scheduler->epoch)
        return STATUS_OK;
    error_set(error, message_status(fault->status), "%s", fault->message);
    return error->status;
}

static enum status dispatch(struct scheduler *scheduler, struct peer *peer,
                            const Gs__Envelope *envelope, double now, struct error *error)
{
    switch (envelope->body_case) {
    case GS__ENVELOPE__BODY_HEARTBEAT:
        send_heartbeat(scheduler, peer->token);
        return STATUS_OK;
    case GS__ENVELOPE__BODY_READY:
        return receive_ready(scheduler, peer, envelope->ready, error);
    case GS__ENVELOPE__BODY_DECLARE:
        return receive_declare(scheduler, peer, envelope->declare, error);
    case GS__ENVELOPE__BODY_LEAVING:
        return receive_leaving(scheduler, envelope, error);
    case GS__ENVELOPE__BODY_GOODBYE:
        receive_goodbye(scheduler, peer, now);
        return STATUS_OK;
    case GS__ENVELOPE__BODY_FAULT:
        return receive_fault(scheduler, envelope->fault, error);
    default:
        return STATUS_OK;
    }
}

void scheduler_receive(struct scheduler *scheduler, uint64_t token, Gs__Envelope *envelope,
                       double now)
{
    struct peer *peer = membership_find(&scheduler->membership, token);
    if (!peer && envelope->body_case == GS__ENVELOPE__BODY_JOIN) {
        receive_join(scheduler, token, envelope, now);
        return;
    }
    struct error error;
    if (scheduler->phase == PHASE_ENDED) {
        scheduler->heard_end_count += peer && envelope->body_case == GS__ENVELOPE__BODY_HEARD_END;
    } else if (peer) {
        peer->last_heard = now;
        if (dispatch(scheduler, peer, envelope, now, &error) != STATUS_OK)
            scheduler_end(scheduler, &error, now);
    } else if (scheduler->phase == PHASE_ASSEMBLING &&
               envelope->body_case == GS__ENVELOPE__BODY_FAULT &&
               receive_fault(scheduler, envelope->fault, &error) != STATUS_OK) {
        scheduler_end(scheduler, &error, now); /* a node that will never join */
    }
    message_free(envelope);
}

static enum status check_liveness(const struct scheduler *scheduler, double now,
                                  struct error *error)
{
    for (const struct peer *peer = scheduler->membership.newest; peer; peer = peer->older) {
        double timeout = fmax(fmin(scheduler->settings->timeout, peer->join->timeout),
                              2 * peer->join->heartbeat_interval);
        if (now - fmax(peer->last_heard, scheduler->awake_since) > timeout)
            return FAIL(error, STATUS_PEER, "%s was lost: silent for %g s (GRADSUM_TIMEOUT)",
                        peer->label, timeout);
    }
    return STATUS_OK;
}

static enum status check_assembly(struct scheduler *scheduler, double now, struct error *error)
{
    double waited = now - scheduler->started_at;
    double limit = scheduler->settings->join_timeout;
    if (scheduler->phase != PHASE_ASSEMBLING || waited < fmin(scheduler->next_notice, limit))
        return STATUS_OK;

    char missing[MISSING_SIZE];
    membership_describe_missing(&scheduler->membership, missing);
    if (waited >= limit)
        return FAIL(error, STATUS_TIMEOUT,
                    "the scheduler gave up after %g s (GRADSUM_JOIN_TIMEOUT) waiting for %s", limit,
                    missing);
    log_warning("still waiting after %.0f s for %s", waited, missing);
    scheduler->next_notice = waited + notice_period;
    return STATUS_OK;
}

void scheduler_tick(struct scheduler *scheduler, double now)
{
    if (now - scheduler->last_tick > OVERSLEPT_SECONDS)
        scheduler->awake_since = now;
    scheduler->last_tick = now;

    struct error error;
    if (check_liveness(scheduler, now, &error) != STATUS_OK ||
        check_assembly(scheduler, now, &error) != STATUS_OK)
        scheduler_end(scheduler, &error, now);
}

uint32_t scheduler_expected_nodes(const struct scheduler *scheduler)
{
    return membership_size(&scheduler->membership);
}

bool scheduler_finished(const struct scheduler *scheduler, double now, struct error *verdict)
{
    bool all_told = !scheduler->awaits_latecomers &&
                    scheduler->heard_end_count >= scheduler->membership.peer_count;
    if (scheduler->phase != PHASE_ENDED || (!all_told && now < scheduler->farewell_deadline))
        return false;
    *verdict = scheduler->verdict;
    return true;
}

enum status scheduler_create(const struct settings *settings, struct postman postman, double now,
                             struct scheduler **created, struct error *error)
{
    struct scheduler *scheduler = malloc(sizeof *scheduler);
    if (!scheduler)
        return FAIL_MEMORY(error, "the scheduler");
    *scheduler = (struct scheduler){
        .settings = settings,
        .postman = postman,
        .started_at = now,
        .next_notice = notice_period,
        .measurement.bytes_per_second = INFINITY,
    };
    membership_init(&scheduler->membership, settings);
    *created = scheduler;
    return STATUS_OK;
}

void scheduler_destroy(struct scheduler *scheduler)
{
    if (!scheduler)
        return;
    membership_free(&scheduler->membership);
    tensors_free(&scheduler->tensors);
    free(scheduler);
}
