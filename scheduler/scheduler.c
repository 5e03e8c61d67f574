#include "scheduler/scheduler.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/net/socket.h"
#include "scheduler/admission.h"
#include "scheduler/attempts.h"
#include "scheduler/elastic/outside.h"
#include "scheduler/elastic/regrouping.h"
#include "scheduler/loss.h"
#include "scheduler/rates/rates.h"
#include "scheduler/recovery.h"
#include "scheduler/standby.h"

static const double notice_period = 30;

static enum status receive_goodbye(struct scheduler *scheduler, struct peer *peer,
                                   const Gs__Goodbye *goodbye, double now, struct error *error)
{
    if (peer->join->is_server) {
        error_set(error, STATUS_OK, "%s was told to stop", peer->label);
        return loss_dismiss(scheduler, peer, *error, error);
    }
    if (goodbye->departs && regrouping_is_possible(scheduler))
        return regrouping_hear_departure(scheduler, peer, goodbye, now, error);
    if (goodbye->group != scheduler->groups.job.id) {
        if (goodbye->epoch == scheduler->epochs.number)
            groups_say_goodbye(&scheduler->groups, peer, goodbye);
        return STATUS_OK;
    }
    scheduler->goodbye_count += !peer->said_goodbye;
    peer->said_goodbye = true;
    if (scheduler->goodbye_count == membership_worker_count(&scheduler->membership))
        scheduler_end(scheduler, &(struct error){STATUS_OK, .message = ""}, now);
    return STATUS_OK;
}

static enum status receive_ready(struct scheduler *scheduler, struct peer *peer,
                                 const Gs__Ready *ready, double now, struct error *error)
{
    loss_hear_ready(scheduler, peer, ready);
    regrouping_hear_ready(scheduler, ready);
    if (peer->stands_by ||
        !epochs_note_ready(&scheduler->epochs, &scheduler->membership, peer, ready))
        return STATUS_OK;
    status_query_note_resumed(&scheduler->status_query, now);
    return scheduler->epochs.has_geometry ? regrouping_hear_all_ready(scheduler, now, error)
                                          : rates_hear_all_ready(scheduler, now, error);
}

static void return_clock_check(struct peer *peer, Gs__ClockCheck check, double now)
{
    check.answered_at = now;
    session_send(&peer->session, ENVELOPE(CLOCK_CHECK, clock_check, &check));
}

static enum status dispatch_from_worker(struct scheduler *scheduler, struct peer *worker,
                                        const Gs__Envelope *envelope, double now,
                                        struct error *error)
{
    struct stall_query *query = &scheduler->stall_query;
    switch (envelope->body_case) {
    case GS__ENVELOPE__BODY_GROUP_JOIN:
        return groups_join(&scheduler->groups, worker, envelope->group_join, error);
    case GS__ENVELOPE__BODY_DECLARE:
        return groups_declare(&scheduler->groups, worker, envelope->declare, error);
    case GS__ENVELOPE__BODY_LEAVING:
        return groups_leave(&scheduler->groups, worker, envelope->leaving, error);
    case GS__ENVELOPE__BODY_TRIAL:
        TRY(loss_hear_trial(scheduler, worker, envelope->trial, now, error));
        return standby_hear_trial(scheduler, worker, envelope->trial, now, error);
    case GS__ENVELOPE__BODY_AT_COMMIT:
        return regrouping_hear_at_commit(scheduler, envelope->at_commit, now, error);
    case GS__ENVELOPE__BODY_RESTATED:
        for (size_t i = 0; i < envelope->restated->n_closed_groups; i++)
            groups_close(&scheduler->groups, envelope->restated->closed_groups[i]);
        return STATUS_OK;
    case GS__ENVELOPE__BODY_PACE:
        rates_hear_pace(scheduler, worker, envelope->pace, now);
        return STATUS_OK;
    case GS__ENVELOPE__BODY_STALL:
        stall_query_open(query, envelope->stall, now);
        return STATUS_OK;
    case GS__ENVELOPE__BODY_STALL_ANSWER:
        stall_query_note(query, worker, envelope->stall_answer);
        return stall_query_close_if_due(query, now, error);
    default:
        return STATUS_OK;
    }
}

static enum status dispatch_while_running(struct scheduler *scheduler, struct peer *peer,
                                          const Gs__Envelope *envelope, double now,
                                          struct error *error)
{
    switch (envelope->body_case) {
    case GS__ENVELOPE__BODY_READY:
        return receive_ready(scheduler, peer, envelope->ready, now, error);
    case GS__ENVELOPE__BODY_READING:
        return rates_hear_reading(scheduler, peer, envelope->reading, now, error);
    case GS__ENVELOPE__BODY_GOODBYE:
        return receive_goodbye(scheduler, peer, envelope->goodbye, now, error);
    case GS__ENVELOPE__BODY_PING:
        return loss_hear_ping(scheduler, peer, now, error);
    case GS__ENVELOPE__BODY_LINK_FAULT:
        return loss_hear_link_fault(scheduler, peer, envelope->link_fault, now, error);
    case GS__ENVELOPE__BODY_ACTIVITY:
        status_query_note(&scheduler->status_query, peer, envelope->activity, now);
        return STATUS_OK;
    default:
        return peer->join->is_server ? STATUS_OK
                                     : dispatch_from_worker(scheduler, peer, envelope, now, error);
    }
}

static enum status act_on(struct scheduler *scheduler, struct peer *peer,
                          const Gs__Envelope *envelope, double now, struct error *error)
{
    if (envelope->body_case == GS__ENVELOPE__BODY_FAULT && peer->is_waiting) {
        error_set(error, message_status(envelope->fault->status), "%s", envelope->fault->message);
        return outside_dismiss(scheduler, peer, error, error);
    }
    if (envelope->body_case == GS__ENVELOPE__BODY_FAULT)
        return loss_hear_fault(scheduler, peer, envelope->fault, now, error);
    if (envelope->body_case == GS__ENVELOPE__BODY_CLOCK_CHECK)
        return_clock_check(peer, *envelope->clock_check, now);
    return scheduler->phase == PHASE_RUNNING && !peer->is_waiting
               ? dispatch_while_running(scheduler, peer, envelope, now, error)
               : STATUS_OK;
}

/* Ids that are known come before any that is given anew, and groups before what is said of them. */
static int round_for(const Gs__Envelope *envelope)
{
    if (envelope->body_case == GS__ENVELOPE__BODY_GROUP_JOIN && envelope->group_join->known_id)
        return 0;
    if (envelope->body_case == GS__ENVELOPE__BODY_DECLARE && envelope->declare->known_id)
        return 1;
    return envelope->body_case == GS__ENVELOPE__BODY_RESTATED ? 1 : 2;
}

static enum status recover(struct scheduler *scheduler, double now, struct error *error)
{
    const struct fifo *backlog = &scheduler->recovery.backlog;
    TRY(recovery_advance(scheduler, now, error));
    for (int round = 0; round < 3; round++) {
        for (size_t i = 0; i < backlog->count && scheduler->phase == PHASE_RUNNING; i++) {
            const struct held_message *held = fifo_at(backlog, i);
            struct peer *peer = membership_find(&scheduler->membership, held->token);
            if (peer && !peer->farewell && round_for(held->envelope) == round)
                TRY(act_on(scheduler, peer, held->envelope, now, error));
        }
    }
    return STATUS_OK;
}

static enum status dispatch(struct scheduler *scheduler, struct peer *peer,
                            const Gs__Envelope *envelope, double now, struct error *error)
{
    /* A Join comes again if the answer was lost with a connection. */
    bool is_join = envelope->body_case == GS__ENVELOPE__BODY_JOIN;
    bool is_heartbeat = envelope->body_case == GS__ENVELOPE__BODY_HEARTBEAT;
    bool is_news = session_receive(&peer->session, envelope);
    peer->last_heard = now;
    if (is_join || (is_heartbeat && envelope->heartbeat->resumes))
        session_resend(&peer->session);
    if (is_join || is_heartbeat)
        admission_send_heartbeat(scheduler, peer);
    if (!is_news)
        return STATUS_OK;
    if (scheduler->phase != PHASE_RECOVERING)
        return act_on(scheduler, peer, envelope, now, error);
    TRY(recovery_hear(scheduler, peer, envelope, error));
    bool may_be_last = envelope->body_case == GS__ENVELOPE__BODY_RESTATED ||
                       envelope->body_case == GS__ENVELOPE__BODY_TRIAL;
    return may_be_last ? recover(scheduler, now, error) : STATUS_OK;
}

/* From someone who has not joined. A fault is that of a node which never will. */
static enum status dispatch_from_stranger(struct scheduler *scheduler, uint64_t token,
                                          const Gs__Envelope *envelope, double now,
                                          struct error *error)
{
    const Gs__Fault *fault =
        envelope->body_case == GS__ENVELOPE__BODY_FAULT ? envelope->fault : NULL;
    if (envelope->body_case == GS__ENVELOPE__BODY_HEARTBEAT) {
        scheduler_disown(scheduler, token);
    } else if (envelope->body_case == GS__ENVELOPE__BODY_LOOK && scheduler->phase != PHASE_ENDED &&
               scheduler->phase != PHASE_DEPUTY) {
        status_query_add_observer(&scheduler->status_query, token, now);
    } else if (fault && !fault->has_joined && !scheduler->has_begun) {
        log_warning("%s", fault->message);
    } else if (fault && !fault->has_joined && scheduler->phase == PHASE_ASSEMBLING &&
               membership_is_of_job(&scheduler->membership, fault->job_name, fault->attempt)) {
        return FAIL(error, message_status(fault->status), "%s", fault->message);
    }
    return STATUS_OK;
}

/* The verdict may have been lost with a connection. */
static void dispatch_after_end(struct scheduler *scheduler, struct peer *peer,
                               const Gs__Envelope *envelope)
{
    peer->heard_end |= envelope->body_case == GS__ENVELOPE__BODY_HEARD_END;
    if (envelope->body_case == GS__ENVELOPE__BODY_HEARTBEAT ||
        envelope->body_case == GS__ENVELOPE__BODY_JOIN)
        scheduler_send_end(scheduler, peer->token, &scheduler->verdict);
}

void scheduler_receive(struct scheduler *scheduler, uint64_t token, Gs__Envelope *envelope,
                       double now)
{
    struct peer *peer = membership_find(&scheduler->membership, token);
    if (!peer && envelope->body_case == GS__ENVELOPE__BODY_JOIN) {
        admission_hear_join(scheduler, token, envelope, now);
        return;
    }
    struct error error;
    if (peer && peer->farewell)
        outside_hear_dismissed(scheduler, peer, envelope);
    else if (peer && scheduler->phase == PHASE_ENDED)
        dispatch_after_end(scheduler, peer, envelope);
    else if ((peer ? dispatch(scheduler, peer, envelope, now, &error)
                   : dispatch_from_stranger(scheduler, token, envelope, now, &error)) != STATUS_OK)
        scheduler_end(scheduler, &error, now);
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
    if (scheduler->phase == PHASE_RECOVERING && recover(scheduler, now, &error) != STATUS_OK)
        scheduler_end(scheduler, &error, now);
    if (scheduler->phase != PHASE_ASSEMBLING && scheduler->phase != PHASE_RUNNING)
        return;
    status_query_tick(&scheduler->status_query, now);
    if (!scheduler->has_begun)
        return;
    standby_tick(scheduler, now);
    outside_tick(scheduler, now);
    bool keeps_seats_open = scheduler->persists && scheduler->phase == PHASE_ASSEMBLING;
    if ((keeps_seats_open ? attempts_tick : loss_tick)(scheduler, now, &error) != STATUS_OK ||
        check_assembly(scheduler, now, &error) != STATUS_OK ||
        rates_tick(scheduler, now, &error) != STATUS_OK ||
        regrouping_tick(scheduler, now, &error) != STATUS_OK ||
        stall_query_close_if_due(&scheduler->stall_query, now, &error) != STATUS_OK)
        scheduler_end(scheduler, &error, now);
}

void scheduler_end(struct scheduler *scheduler, const struct error *verdict, double now)
{
    life_cycle_end(scheduler, verdict, now);
}

bool scheduler_finished(const struct scheduler *scheduler, double now, struct error *verdict)
{
    if (!life_cycle_is_over(scheduler, now))
        return false;
    *verdict = scheduler->verdict;
    return true;
}

uint32_t scheduler_expected_nodes(const struct scheduler *scheduler)
{
    return membership_size(&scheduler->membership) + scheduler->membership.standby_count +
           scheduler->membership.outside_count;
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
        .phase = PHASE_ASSEMBLING,
        .has_begun = true,
        .started_at = now,
        .last_tick = now,
        .awake_since = -INFINITY,
        .next_notice = notice_period,
        .groups.membership = &scheduler->membership,
        .epochs.survey = {&scheduler->membership, .links = &scheduler->epochs.links},
        .healing.last_epoch_at = -INFINITY,
        .regrouping.at_commit_since = INFINITY,
        .stall_query.groups = &scheduler->groups,
        .status_query = {&scheduler->membership, &scheduler->epochs, outbox, .job_started_at = now},
    };
    membership_init(&scheduler->membership, settings, outbox);
    *created = scheduler;
    return STATUS_OK;
}

void scheduler_persist(struct scheduler *scheduler)
{
    scheduler->persists = scheduler->membership.follows_workers = true;
    scheduler->has_begun = false;
}

void scheduler_deputize(struct scheduler *scheduler, struct own_worker own)
{
    scheduler->phase = PHASE_DEPUTY;
    scheduler->recovery.own = own;
}

bool scheduler_may_be_succeeded(const struct scheduler *scheduler)
{
    return scheduler->phase <= PHASE_RECOVERING ||
           (scheduler->phase == PHASE_RUNNING && scheduler->epochs.has_geometry);
}

bool scheduler_describe_move(const struct scheduler *scheduler, Gs__Moved *moved)
{
    const struct recovery *recovery = &scheduler->recovery;
    if (!recovery->has_taken_over)
        return false;
    struct node *own = &recovery->roster->nodes[recovery->roster->self];
    bool is_wildcard = strcmp(own->address, wildcard_like(own->address)) == 0;
    gs__moved__init(moved);
    moved->job_name = (char *)scheduler->settings->job_name;
    moved->address = is_wildcard ? (char *)scheduler->settings->scheduler_host : own->address;
    moved->port = (uint32_t)own->deputy_port;
    moved->is_elastic = membership_is_elastic(&scheduler->membership);
    return true;
}

bool scheduler_give_way(struct scheduler *scheduler, const Gs__Envelope *move)
{
    const struct membership *membership = &scheduler->membership;
    if (scheduler->phase != PHASE_ASSEMBLING ||
        !membership_is_of_job(membership, move->moved->job_name, 0) ||
        (membership->first_worker && !move->moved->is_elastic))
        return false;
    for (const struct peer *peer = membership->newest; peer; peer = peer->older)
        outbox_send(scheduler->outbox, peer->token, move);
    return true;
}

bool scheduler_is_busy(const struct scheduler *scheduler)
{
    return scheduler->has_begun && scheduler->phase != PHASE_ENDED;
}

void scheduler_destroy(struct scheduler *scheduler)
{
    if (!scheduler)
        return;
    membership_free(&scheduler->membership);
    groups_free(&scheduler->groups);
    epochs_free(&scheduler->epochs);
    recovery_free(&scheduler->recovery);
    free(scheduler);
}
