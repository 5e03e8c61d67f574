#include "scheduler/scheduler.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "scheduler/loss.h"

static const double notice_period = 30;

static void send_heartbeat(struct scheduler *scheduler, uint64_t token)
{
    char missing[MISSING_SIZE] = "";
    if (scheduler->phase == PHASE_ASSEMBLING)
        membership_describe_missing(&scheduler->membership, missing);
    Gs__Heartbeat heartbeat = GS__HEARTBEAT__INIT;
    heartbeat.waiting_for = missing;
    outbox_send(scheduler->outbox, token, ENVELOPE(HEARTBEAT, heartbeat, &heartbeat));
}

static enum status welcome(struct scheduler *scheduler, struct error *error)
{
    const struct membership *membership = &scheduler->membership;
    if (scheduler->phase == PHASE_RUNNING) {
        char news[LABEL_SIZE + 16];
        snprintf(news, sizeof news, "%s has joined", membership->newest->label);
        return scheduler_change_servers(scheduler, news, error);
    }
    if (!membership_is_complete(membership))
        return STATUS_OK;
    TRY(membership_check_addresses(membership, error));
    return scheduler_begin_epoch(scheduler, "", error);
}

/* Before the job has assembled nobody can tell which of two conflicting nodes is wrong, so a
 * conflict ends it. Afterwards it is the newcomer, and only that one is turned away. */
static void receive_join(struct scheduler *scheduler, uint64_t token, Gs__Envelope *envelope,
                         double now)
{
    struct error error;
    if (scheduler->phase == PHASE_ENDED) {
        /* Unless it was awaited, the newcomer belongs to the next job, and will try again. */
        if (scheduler->awaits_latecomers &&
            membership_is_of_job(&scheduler->membership, envelope->join->job_name,
                                 envelope->join->attempt))
            scheduler_send_end(scheduler, token, &scheduler->verdict);
        message_free(envelope);
        return;
    }
    bool belongs =
        membership_screen(&scheduler->membership, token, envelope->join, &error) == STATUS_OK;
    if (!belongs ||
        membership_admit(&scheduler->membership, token, envelope, now, &error) != STATUS_OK) {
        if (belongs && scheduler->phase == PHASE_ASSEMBLING)
            scheduler_end(scheduler, &error, now);
        else
            log_warning("turned a node away: %s", error.message);
        scheduler_send_end(scheduler, token, &error);
        message_free(envelope);
        return;
    }
    send_heartbeat(scheduler, token);
    if (welcome(scheduler, &error) != STATUS_OK)
        scheduler_end(scheduler, &error, now);
}

static enum status receive_declare(struct scheduler *scheduler, const struct peer *peer,
                                   const Gs__Declare *declare, struct error *error)
{
    /* A tensor keeps its declarer's label, and only workers last as long as the job. */
    if (peer->join->is_server)
        return STATUS_OK;
    Gs__TensorId answer = GS__TENSOR_ID__INIT;
    TRY(tensors_declare(&scheduler->tensors, peer->label, declare, &answer, error));
    outbox_send(scheduler->outbox, peer->token, ENVELOPE(TENSOR_ID, tensor_id, &answer));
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
        outbox_send_to_all(scheduler->outbox, &scheduler->membership, message_pack(envelope));
    }
    uint32_t worker_count = membership_worker_count(&scheduler->membership);
    if (scheduler->leaving_count < worker_count)
        return STATUS_OK;
    return tensors_check_shared(&scheduler->tensors, worker_count, error);
}

static enum status receive_goodbye(struct scheduler *scheduler, struct peer *peer, double now,
                                   struct error *error)
{
    const struct membership *membership = &scheduler->membership;
    if (peer->said_goodbye || scheduler->phase != PHASE_RUNNING)
        return STATUS_OK;
    if (peer->join->is_server) {
        error_set(error, STATUS_OK, "%s was told to stop", peer->label);
        return loss_settle(scheduler, peer, error);
    }
    peer->said_goodbye = true;
    if (++scheduler->goodbye_count == membership_worker_count(membership))
        scheduler_end(scheduler, &(struct error){STATUS_OK, .message = ""}, now);
    return STATUS_OK;
}

static void receive_stall(struct scheduler *scheduler, const Gs__Stall *stall, double now)
{
    Gs__StallQuery question = GS__STALL_QUERY__INIT;
    if (scheduler->phase == PHASE_RUNNING &&
        stall_query_open(&scheduler->stall_query, stall, now, &question))
        outbox_send_to_all(scheduler->outbox, &scheduler->membership,
                           message_pack(ENVELOPE(STALL_QUERY, stall_query, &question)));
}

static void return_clock_check(struct scheduler *scheduler, const struct peer *peer,
                               Gs__ClockCheck check, double now)
{
    check.answered_at = now;
    outbox_send(scheduler->outbox, peer->token, ENVELOPE(CLOCK_CHECK, clock_check, &check));
}

static enum status dispatch(struct scheduler *scheduler, struct peer *peer,
                            const Gs__Envelope *envelope, double now, struct error *error)
{
    switch (envelope->body_case) {
    case GS__ENVELOPE__BODY_JOIN: /* again, since no answer came */
    case GS__ENVELOPE__BODY_HEARTBEAT:
        send_heartbeat(scheduler, peer->token);
        return STATUS_OK;
    case GS__ENVELOPE__BODY_READY:
        if (!epochs_note_ready(&scheduler->epochs, &scheduler->membership, peer, envelope->ready))
            return STATUS_OK;
        return scheduler_begin_epoch(scheduler, "", error);
    case GS__ENVELOPE__BODY_DECLARE:
        return receive_declare(scheduler, peer, envelope->declare, error);
    case GS__ENVELOPE__BODY_LEAVING:
        return receive_leaving(scheduler, envelope, error);
    case GS__ENVELOPE__BODY_GOODBYE:
        return receive_goodbye(scheduler, peer, now, error);
    case GS__ENVELOPE__BODY_PING:
        return loss_hear_ping(scheduler, peer, error);
    case GS__ENVELOPE__BODY_FAULT:
        return loss_hear_fault(scheduler, peer, envelope->fault, now, error);
    case GS__ENVELOPE__BODY_STALL:
        receive_stall(scheduler, envelope->stall, now);
        return STATUS_OK;
    case GS__ENVELOPE__BODY_STALL_ANSWER:
        stall_query_note(&scheduler->stall_query, peer, envelope->stall_answer);
        return stall_query_close_if_due(&scheduler->stall_query, &scheduler->membership, now,
                                        error);
    case GS__ENVELOPE__BODY_ACTIVITY:
        status_query_note(&scheduler->status_query, peer, envelope->activity, now);
        return STATUS_OK;
    case GS__ENVELOPE__BODY_CLOCK_CHECK:
        return_clock_check(scheduler, peer, *envelope->clock_check, now);
        return STATUS_OK;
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
    } else if (envelope->body_case == GS__ENVELOPE__BODY_LOOK) {
        status_query_add_observer(&scheduler->status_query, token, now);
    } else if (scheduler->phase == PHASE_ASSEMBLING &&
               envelope->body_case == GS__ENVELOPE__BODY_FAULT && !envelope->fault->has_joined &&
               membership_is_of_job(&scheduler->membership, envelope->fault->job_name,
                                    envelope->fault->attempt) &&
               loss_read_fault(envelope->fault, &error) != STATUS_OK) {
        scheduler_end(scheduler, &error, now); /* a node that will never join */
    }
    message_free(envelope);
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
    if (scheduler->phase == PHASE_ENDED)
        return;
    status_query_tick(&scheduler->status_query, now);
    if (loss_check_liveness(scheduler, now, &error) != STATUS_OK ||
        check_assembly(scheduler, now, &error) != STATUS_OK ||
        stall_query_close_if_due(&scheduler->stall_query, &scheduler->membership, now, &error) !=
            STATUS_OK)
        scheduler_end(scheduler, &error, now);
}

uint32_t scheduler_expected_nodes(const struct scheduler *scheduler)
{
    return membership_size(&scheduler->membership);
}

uint32_t scheduler_missing_nodes(const struct scheduler *scheduler)
{
    return scheduler_expected_nodes(scheduler) - scheduler->membership.peer_count;
}

const char *scheduler_address_of(const struct scheduler *scheduler, uint64_t token)
{
    const struct peer *peer = membership_find(&scheduler->membership, token);
    return peer ? peer->join->node->address : NULL;
}

enum status scheduler_create(const struct settings *settings, struct outbox outbox, double now,
                             struct scheduler **created, struct error *error)
{
    struct scheduler *scheduler = malloc(sizeof *scheduler);
    if (!scheduler)
        return FAIL_MEMORY(error, "the scheduler");
    *scheduler = (struct scheduler){
        .settings = settings,
        .outbox = outbox,
        .started_at = now,
        .next_notice = notice_period,
        .status_query = {&scheduler->membership, &scheduler->epochs, outbox, .job_started_at = now},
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
