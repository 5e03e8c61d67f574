#include "scheduler/life_cycle.h"

#include "common/control/timing.h"
#include "scheduler/transport.h"

/* How long the verdict is kept for nodes that have not confirmed it, or have not even joined. A
 * lost node never confirms it, and the job's next attempt may be waiting for the port. */
static const double farewell_seconds = 3;
static const double brief_farewell_seconds = 0.5;

void scheduler_send_end(struct scheduler *scheduler, uint64_t token, const struct error *verdict)
{
    Gs__End end = GS__END__INIT;
    end.status = verdict->status;
    end.message = (char *)verdict->message;
    outbox_send(scheduler->outbox, token, ENVELOPE(END, end, &end));
}

void scheduler_disown(struct scheduler *scheduler, uint64_t token)
{
    Gs__End end = GS__END__INIT;
    end.status = STATUS_PEER;
    end.message = "the scheduler was lost: the one at its address now does not know this node";
    end.is_unknown = true;
    outbox_send(scheduler->outbox, token, ENVELOPE(END, end, &end));
}

enum status life_cycle_start(struct scheduler *scheduler, struct error *error)
{
    TRY(membership_check_addresses(&scheduler->membership, error));
    transport_choose(&scheduler->membership);
    scheduler->epochs.job = scheduler->epochs.ticket =
        scheduler->membership.nodes[0]->join->node->id;
    quorum_take(&scheduler->regrouping.quorum, &scheduler->membership);
    return scheduler_begin_epoch(scheduler, "", 0, error);
}

static void log_end(const struct error *verdict)
{
    if (verdict->status == STATUS_OK)
        log_warning("an attempt has finished");
    else
        log_warning("an attempt has failed: %s", verdict->message);
}

void life_cycle_end(struct scheduler *scheduler, const struct error *verdict, double now)
{
    if (scheduler->phase == PHASE_ENDED)
        return;
    scheduler->had_assembled = scheduler->phase != PHASE_ASSEMBLING;
    scheduler->phase = PHASE_ENDED;
    scheduler->ended_at = now;
    scheduler->verdict = *verdict;
    if (scheduler->persists && scheduler->has_begun)
        log_end(verdict);
    for (struct peer *peer = scheduler->membership.newest; peer; peer = peer->older)
        scheduler_send_end(scheduler, peer->token, verdict);
    for (struct peer *peer = scheduler->membership.standing_by; peer; peer = peer->older)
        scheduler_send_end(scheduler, peer->token, verdict);
    for (struct peer *peer = scheduler->membership.outside; peer; peer = peer->older)
        scheduler_send_end(scheduler, peer->token, peer->farewell ? peer->farewell : verdict);
}

bool life_cycle_awaits_latecomers(const struct scheduler *scheduler)
{
    return !scheduler->persists && !scheduler->had_assembled &&
           scheduler->verdict.status != STATUS_ABORTED;
}

/* A node that missed a good end would take the scheduler for lost, and fail. */
static double seconds_for(const struct scheduler *scheduler, const struct peer *peer)
{
    if (scheduler->verdict.status != STATUS_OK)
        return scheduler->had_assembled || scheduler->persists ? brief_farewell_seconds
                                                               : farewell_seconds;
    if (peer->join->is_server)
        return farewell_seconds;
    return timing_longest_silence(scheduler->settings->timeout, peer->join->heartbeat_interval);
}

bool life_cycle_is_over(const struct scheduler *scheduler, double now)
{
    if (scheduler->phase != PHASE_ENDED)
        return false;
    double waited = now - fmax(scheduler->ended_at, scheduler->awake_since);
    for (const struct peer *peer = scheduler->membership.newest; peer; peer = peer->older) {
        if (!peer->heard_end && waited < seconds_for(scheduler, peer))
            return false;
    }
    return !life_cycle_awaits_latecomers(scheduler) || waited >= farewell_seconds;
}

enum status scheduler_begin_epoch(struct scheduler *scheduler, const char *news, double outage,
                                  struct error *error)
{
    struct regrouping *regrouping = &scheduler->regrouping;
    Gs__Roster roster = GS__ROSTER__INIT;
    roster.news = (char *)news;
    roster.outage = outage;
    roster.quorum = regrouping->quorum.ids;
    roster.n_quorum =
        scheduler->epochs.generation > 0 && !regrouping->is_agreed ? regrouping->quorum.count : 0;
    TRY(epochs_begin(&scheduler->epochs, &scheduler->membership, roster, error));
    scheduler->phase = PHASE_RUNNING;
    scheduler->healing.is_due = false;
    scheduler->watch.low_pace = 0;
    return STATUS_OK;
}

enum status scheduler_change_servers(struct scheduler *scheduler, const char *news,
                                     struct error *error)
{
    uint32_t count = scheduler->membership.server_count;
    log_warning("%s; going on with %u server%s", news, count, count == 1 ? "" : "s");
    scheduler->servers_have_changed = true;
    return scheduler_begin_epoch(scheduler, news, 0, error);
}
