#include "scheduler/admission.h"

#include <math.h>

#include "scheduler/attempts.h"
#include "scheduler/elastic/outside.h"
#include "scheduler/elastic/regrouping.h"
#include "scheduler/loss.h"
#include "scheduler/recovery.h"
#include "scheduler/standby.h"
#include "scheduler/transport.h"

void admission_send_heartbeat(const struct scheduler *scheduler, struct peer *peer)
{
    char missing[MISSING_SIZE] = "";
    if (scheduler->phase == PHASE_ASSEMBLING)
        membership_describe_missing(&scheduler->membership, missing);
    Gs__Heartbeat heartbeat = GS__HEARTBEAT__INIT;
    heartbeat.waiting_for =
        peer->is_waiting ? (char *)outside_describe_wait(&scheduler->membership) : missing;
    session_send(&peer->session, ENVELOPE(HEARTBEAT, heartbeat, &heartbeat));
}

static enum status welcome(struct scheduler *scheduler, struct peer *peer, double now,
                           struct error *error)
{
    const struct membership *membership = &scheduler->membership;
    scheduler->seated_at = now;
    admission_send_heartbeat(scheduler, peer);
    if (peer->stands_by || peer->is_waiting)
        transport_follow(membership, peer);
    if (peer->is_waiting)
        return regrouping_tick(scheduler, now, error);
    if (peer->stands_by) {
        standby_begin(peer, "", fmax(peer->standby.next_trial, now));
        standby_tick(scheduler, now);
        return STATUS_OK;
    }
    if (scheduler->persists || !membership_is_complete(membership))
        return STATUS_OK;
    return life_cycle_start(scheduler, error);
}

/* False if the node need not wait. */
static bool defer(struct scheduler *scheduler, uint64_t token, const Gs__Join *join, double now)
{
    Gs__Heartbeat heartbeat = GS__HEARTBEAT__INIT;
    heartbeat.waiting_for = (char *)attempts_make_way(scheduler, join, now);
    if (heartbeat.waiting_for)
        outbox_send(scheduler->outbox, token, ENVELOPE(HEARTBEAT, heartbeat, &heartbeat));
    return heartbeat.waiting_for != NULL;
}

static void begin(struct scheduler *scheduler, double now)
{
    scheduler->has_begun = true;
    scheduler->started_at = scheduler->status_query.job_started_at = now;
}

/* A persistent server keeps trying. */
static void log_refusal(struct scheduler *scheduler, const struct error *refusal)
{
    if (strcmp(refusal->message, scheduler->last_refusal.message) != 0)
        log_warning("turned a node away: %s", refusal->message);
    scheduler->last_refusal = *refusal;
}

/* Before the job has assembled nobody can tell which of two conflicting nodes is wrong, so a
 * conflict ends it. Afterwards it is the newcomer, and only that one is turned away. */
static void hear_newcomer(struct scheduler *scheduler, uint64_t token, Gs__Envelope *envelope,
                          double now)
{
    struct error error;
    if (scheduler->persists && defer(scheduler, token, envelope->join, now)) {
        message_free(envelope);
        return;
    }
    if (scheduler->phase == PHASE_ENDED) {
        /* Unless it was awaited, the newcomer belongs to the next job, and will try again. */
        if (life_cycle_awaits_latecomers(scheduler) &&
            membership_is_of_job(&scheduler->membership, envelope->join->job_name,
                                 envelope->join->attempt))
            scheduler_send_end(scheduler, token, &scheduler->verdict);
        message_free(envelope);
        return;
    }
    bool belongs = membership_screen(&scheduler->membership, envelope->join, &error) == STATUS_OK;
    if (belongs && !scheduler->has_begun)
        begin(scheduler, now);
    if (!belongs ||
        membership_admit(&scheduler->membership, token, envelope, now, &error) != STATUS_OK) {
        if (belongs && scheduler->phase == PHASE_ASSEMBLING)
            life_cycle_end(scheduler, &error, now);
        else
            log_refusal(scheduler, &error);
        scheduler_send_end(scheduler, token, &error);
        message_free(envelope);
        return;
    }
    if (welcome(scheduler, membership_find(&scheduler->membership, token), now, &error) !=
        STATUS_OK)
        life_cycle_end(scheduler, &error, now);
}

/* The job can do without a server for a while, but not without a worker. */
static enum status readmit(struct scheduler *scheduler, uint64_t token, Gs__Envelope *envelope,
                           double now, struct error *error)
{
    struct membership *membership = &scheduler->membership;
    TRY(membership_screen(membership, envelope->join, error));
    if (!envelope->join->is_server)
        return FAIL(error, STATUS_PEER, "the job has gone on without this machine");
    struct peer *before = membership_find_server(membership, envelope->join->node->id);
    TRY(membership_admit(membership, token, envelope, now, error));
    struct peer *server = membership_find(membership, token);
    struct error verdict;
    if ((before && loss_hear_return(scheduler, before, server, &verdict) != STATUS_OK) ||
        welcome(scheduler, server, now, &verdict) != STATUS_OK)
        life_cycle_end(scheduler, &verdict, now);
    return STATUS_OK;
}

static void hear_resumption(struct scheduler *scheduler, uint64_t token, Gs__Envelope *envelope,
                            double now)
{
    struct error refusal = scheduler->verdict;
    bool is_ours = scheduler->epochs.number > 0 &&
                   envelope->join->resumption->ticket == scheduler->epochs.ticket;
    if (scheduler->phase <= PHASE_RECOVERING) {
        if (recovery_hear_join(scheduler, token, envelope, now, &refusal) == STATUS_OK) {
            struct peer *peer = membership_find(&scheduler->membership, token);
            if (peer)
                admission_send_heartbeat(scheduler, peer);
            return;
        }
    } else if (is_ours && (scheduler->phase == PHASE_RUNNING || !envelope->join->is_server)) {
        if (readmit(scheduler, token, envelope, now, &refusal) == STATUS_OK)
            return;
    } else if (!is_ours) {
        scheduler_disown(scheduler, token);
        message_free(envelope);
        return;
    }
    scheduler_send_end(scheduler, token, &refusal);
    message_free(envelope);
}

void admission_hear_join(struct scheduler *scheduler, uint64_t token, Gs__Envelope *envelope,
                         double now)
{
    if (envelope->join->resumption) {
        hear_resumption(scheduler, token, envelope, now);
        return;
    }
    if (scheduler->phase > PHASE_RECOVERING) {
        hear_newcomer(scheduler, token, envelope, now);
        return;
    }
    scheduler_disown(scheduler, token);
    message_free(envelope);
}
