#include "scheduler/loss.h"

#include <stdio.h>

#include "common/control/timing.h"
#include "scheduler/elastic/regrouping.h"
#include "scheduler/standby.h"
#include "scheduler/transport.h"

/* For a node whose port refuses to show that it is alive. */
static const double ping_seconds = 1;

/* Between two epochs that only make connections anew. */
static const double shortest_healing_period = 0.25;

enum {
    MOST_FUTILE_EPOCHS = 2,
    MOST_DOUBLINGS = 6,
};

static enum status go_on_without(struct scheduler *scheduler, uint32_t count, struct error cause,
                                 struct error *error)
{
    char news[sizeof cause.message + 64];
    snprintf(news, sizeof news, count == 1 ? "%s" : "%s (and %u more server%s)", cause.message,
             count - 1, count == 2 ? "" : "s");
    scheduler->healing.futile_count = 0;
    return scheduler_change_servers(scheduler, news, error);
}

static void set_aside(struct scheduler *scheduler, struct peer *server, const struct error *cause,
                      double first_trial)
{
    membership_set_aside(&scheduler->membership, server);
    standby_begin(server, cause->message, first_trial);
}

/* `error` comes in as the cause. */
static enum status settle(struct scheduler *scheduler, struct peer *lost, double now,
                          struct error *error)
{
    if (!lost->join->is_server && regrouping_is_possible(scheduler))
        return regrouping_expel(scheduler, lost, error->link_fault.kind == LINK_FAULT_REFUSED, now,
                                error);
    if (!lost->join->is_server || scheduler->phase != PHASE_RUNNING)
        return error->status;
    set_aside(scheduler, lost, error, now);
    return go_on_without(scheduler, 1, *error, error);
}

enum status loss_dismiss(struct scheduler *scheduler, struct peer *server, struct error cause,
                         struct error *error)
{
    struct error farewell = cause;
    bool has_share = !server->stands_by;
    error_prefix(&farewell, "the job goes on without this server, as ");
    scheduler_send_end(scheduler, server->token, &farewell);
    if (has_share)
        membership_set_aside(&scheduler->membership, server);
    membership_forget(&scheduler->membership, server);
    return has_share ? go_on_without(scheduler, 1, cause, error) : STATUS_OK;
}

enum status loss_hear_return(struct scheduler *scheduler, struct peer *before, struct peer *server,
                             struct error *error)
{
    struct membership *membership = &scheduler->membership;
    struct error cause;
    bool had_share = !before->stands_by;
    error_set(&cause, STATUS_PEER, "%s had lost touch with the scheduler", before->label);
    peer_renumber(server, before->join->node->number);
    membership->servers_ever--;
    server->has_served = before->has_served;
    server->futile_drops = before->futile_drops;
    server->standby = before->standby;
    if (had_share)
        membership_set_aside(membership, before);
    membership_forget(membership, before);
    return had_share ? go_on_without(scheduler, 1, cause, error) : STATUS_OK;
}

enum status loss_hear_fault(struct scheduler *scheduler, struct peer *peer, const Gs__Fault *fault,
                            double now, struct error *error)
{
    error_set(error, message_status(fault->status), "%s", fault->message);
    groups_name_in(&scheduler->groups, fault->group, error);

    /* What ranks do wrong together, they would do again. */
    bool is_of_machine = error->status == STATUS_MEMORY || error->status == STATUS_SYSTEM ||
                         error->status == STATUS_PEER || error->status == STATUS_DEVICE;
    if (!peer->join->is_server && is_of_machine && regrouping_is_possible(scheduler))
        return regrouping_expel(scheduler, peer, true, now, error);

    /* What a server of the first line-up cannot do, the user would want to put right. */
    bool is_own = error->status == STATUS_ABORTED || peer->stands_by ||
                  (error->status != STATUS_MISMATCH && scheduler->servers_have_changed);
    if (error->status != STATUS_OK && is_own && peer->join->is_server &&
        scheduler->phase == PHASE_RUNNING)
        return loss_dismiss(scheduler, peer, *error, error);
    return error->status;
}

/* ---- Connections that break ---- */

static enum status heal_if_due(struct scheduler *scheduler, double now, struct error *error)
{
    struct healing *healing = &scheduler->healing;
    if (!healing->is_due || now < healing->last_epoch_at + shortest_healing_period)
        return STATUS_OK;
    bool was_silent = healing->cause.link_fault.kind == LINK_FAULT_SILENT;
    healing->last_epoch_at = now;
    log_warning("%s; connecting anew", healing->cause.message);
    return scheduler_begin_epoch(scheduler, healing->cause.message,
                                 was_silent ? timing_data_silence(scheduler->settings->timeout) : 0,
                                 error);
}

void loss_hear_ready(struct scheduler *scheduler, struct peer *peer, const Gs__Ready *ready)
{
    if (ready->progress != peer->progress)
        scheduler->healing.futile_count = 0;
    peer->progress = ready->progress;
    scheduler->healing.connected_at = peer->last_heard;
}

/* Some paths let connections be made, but carry no data, as with a wrong MTU. Epoch after epoch
 * then fails as soon as it can, which for a NIC may be minutes, and no operation finishes. Resets
 * do not count, since those also strike connections that have nothing to carry. */
static bool is_futile(struct scheduler *scheduler, enum link_fault_kind kind, double now)
{
    struct healing *healing = &scheduler->healing;
    double timeout = scheduler->settings->timeout;
    if (kind == LINK_FAULT_CLOSED)
        return false;
    bool has_connected = healing->connected_at >= healing->last_epoch_at;
    if (kind == LINK_FAULT_SILENT && has_connected &&
        now - healing->connected_at > timing_data_silence(timeout) + 4 * timing_retry(timeout))
        healing->futile_count = 0;
    if (healing->futile_count++ == 0)
        healing->futile_since = now;
    return healing->futile_count > MOST_FUTILE_EPOCHS &&
           now - fmax(healing->futile_since, scheduler->awake_since) > timeout;
}

/* ---- Nodes that are out of reach ---- */

/* False if it has no connection to the scheduler either. */
static bool ping(struct peer *peer)
{
    return session_send(&peer->session, EMPTY_ENVELOPE(PING, ping)) != SENDING_AWAITS_CONNECTION;
}

static enum status pursue_inquiry(struct scheduler *scheduler, struct peer *peer, double now,
                                  struct error *error)
{
    const struct inquiry *inquiry = &peer->inquiry;
    if (!inquiry->is_open || peer->farewell)
        return STATUS_OK;
    bool may_answer =
        ping(peer) && now - fmax(inquiry->asked_at, scheduler->awake_since) <= ping_seconds;
    if (may_answer || inquiry->cause.link_fault.kind != LINK_FAULT_REFUSED)
        return STATUS_OK;
    *error = inquiry->cause;
    return settle(scheduler, peer, now, error);
}

enum status loss_hear_ping(struct scheduler *scheduler, struct peer *peer, double now,
                           struct error *error)
{
    bool ends_job = peer->inquiry.is_open && peer->inquiry.ends_job_if_alive;
    peer->inquiry.is_open = false;
    if (!ends_job)
        return STATUS_OK;
    *error = peer->inquiry.cause;
    return !peer->join->is_server && regrouping_is_possible(scheduler)
               ? regrouping_expel(scheduler, peer, false, now, error)
               : error->status;
}

/* A node that has never been reachable is a mistake in the set-up, and not a loss. If the node
 * does not answer either, its silence is the better explanation. */
static void inquire(const struct scheduler *scheduler, const struct peer *reporter,
                    struct peer *peer, const struct error *cause, double now)
{
    bool is_misplaced = !scheduler->epochs.has_worked && !reporter->join->is_server;
    bool ends_job = is_misplaced || cause->link_fault.kind != LINK_FAULT_REFUSED;
    if (!peer->inquiry.is_open || ends_job > peer->inquiry.ends_job_if_alive)
        peer->inquiry = (struct inquiry){true, ends_job, now, *cause};
}

/* Either end may be why two workers cannot reach each other. An elastic job gives up a newcomer, or
 * else the one that has had such trouble more often. */
static struct peer *likelier_culprit(const struct scheduler *scheduler, struct peer *reporter,
                                     struct peer *peer, const struct error *cause)
{
    if (!regrouping_is_possible(scheduler) || reporter->join->is_server || peer->join->is_server ||
        cause->link_fault.kind == LINK_FAULT_REFUSED)
        return peer;
    reporter->strikes++;
    peer->strikes++;
    if (reporter->is_proven != peer->is_proven)
        return peer->is_proven ? reporter : peer;
    return reporter->strikes > peer->strikes ? reporter : peer;
}

/* All the servers that a node names go at once, which makes one pause. Each pause that a useless
 * one has caused doubles the time until it is tried again. */
static enum status blame(struct scheduler *scheduler, struct peer *reporter, struct peer **peers,
                         size_t count, const struct error *cause, double now, struct error *error)
{
    uint32_t dropped = 0;
    for (size_t i = 0; i < count; i++) {
        struct peer *peer = peers[i];
        struct error own = *cause;
        if (i > 0)
            error_set(&own, STATUS_PEER, "%s cannot reach %s", reporter->label, peer->label);
        own.link_fault = cause->link_fault;
        if (peer->stands_by)
            continue;
        if (!peer->join->is_server || !scheduler->epochs.has_worked) {
            peers[i] = likelier_culprit(scheduler, reporter, peer, cause);
            inquire(scheduler, reporter, peers[i], &own, now);
            continue;
        }
        bool was_futile = cause->link_fault.kind < LINK_FAULT_REFUSED;
        double delay =
            ldexp(scheduler->settings->timeout, (int)min_u64(peer->futile_drops, MOST_DOUBLINGS));
        peer->futile_drops += was_futile;
        set_aside(scheduler, peer, &own, now + (was_futile ? delay : 0));
        dropped++;
    }
    if (dropped > 0)
        TRY(go_on_without(scheduler, dropped, *cause, error));
    for (size_t i = 0; i < count; i++)
        TRY(pursue_inquiry(scheduler, peers[i], now, error));
    return STATUS_OK;
}

static enum status hear_break(struct scheduler *scheduler, struct peer *reporter,
                              struct peer *other, const struct error *cause, double now,
                              struct error *error)
{
    enum link_fault_kind kind = cause->link_fault.kind;
    if (scheduler->healing.is_due)
        return STATUS_OK;
    const struct membership *membership = &scheduler->membership;
    struct peer *culprit = reporter->join->is_server ? reporter : other;
    bool has_way_out = kind == LINK_FAULT_FAILED && transport_may_fall_back(membership, culprit);
    bool is_trial = has_way_out && !scheduler->epochs.has_geometry;
    bool never_worked = kind == LINK_FAULT_FAILED && !scheduler->epochs.has_worked;
    if (is_trial || never_worked || is_futile(scheduler, kind, now)) {
        if (!has_way_out)
            return blame(scheduler, reporter, &culprit, 1, cause, now, error);
        /* If the fault was not the server's, the next one is believed at once. */
        bool is_alone = culprit->join->is_server && !is_trial;
        transport_fall_back(membership, is_alone ? culprit : NULL, cause->message);
        if (!is_alone)
            scheduler->healing.futile_count = 0;
        return scheduler_begin_epoch(scheduler, is_trial ? "" : cause->message, 0, error);
    }
    scheduler->healing.is_due = true;
    scheduler->healing.cause = *cause;
    return heal_if_due(scheduler, now, error);
}

enum status loss_hear_link_fault(struct scheduler *scheduler, struct peer *reporter,
                                 const Gs__LinkFault *fault, double now, struct error *error)
{
    const struct membership *membership = &scheduler->membership;
    struct peer *peers[MAX_LINK_FAULT_PEERS];
    size_t count = 0;
    for (size_t i = 0; i < min_u64(fault->n_peers, MAX_LINK_FAULT_PEERS); i++) {
        if (scheduler->phase == PHASE_RUNNING && fault->peers[i] < membership_size(membership))
            peers[count++] = membership->nodes[fault->peers[i]];
    }
    /* Connections of an earlier epoch close as their owners move on, which is no fault. */
    if (count == 0 || fault->epoch != scheduler->epochs.number || reporter->stands_by ||
        fault->kind == LINK_FAULT_NONE || fault->kind > LINK_FAULT_UNREACHABLE)
        return STATUS_OK;

    struct error cause;
    error_set(&cause, STATUS_PEER, "%s", fault->message);
    cause.link_fault.kind = (enum link_fault_kind)fault->kind;
    if (fault->kind < LINK_FAULT_REFUSED)
        return hear_break(scheduler, reporter, peers[0], &cause, now, error);
    return blame(scheduler, reporter, peers, count, &cause, now, error);
}

/* A server is not waited for beyond the timeout, since it loses nothing by being dropped. */
static enum status check_silence(struct scheduler *scheduler, struct peer *peer, double now,
                                 struct error *error)
{
    double heartbeat = peer->join->heartbeat_interval;
    double timeout = fmax(fmin(scheduler->settings->timeout, peer->join->timeout), 2 * heartbeat);
    bool is_dispensable = peer->join->is_server && scheduler->phase == PHASE_RUNNING;
    double limit = is_dispensable ? timeout : timing_longest_silence(timeout, heartbeat);
    if (now - fmax(peer->last_heard, scheduler->awake_since) <= limit)
        return STATUS_OK;
    error_set(error, STATUS_PEER, "%s was lost: silent for %g s (GRADSUM_TIMEOUT)", peer->label,
              timeout);
    return settle(scheduler, peer, now, error);
}

/* A worker that dies before it has made an epoch's connections leaves none to break. So if its
 * connection to the scheduler has closed too, another machine tries its port. */
static void look_for(struct scheduler *scheduler, struct peer *worker, double now)
{
    const struct membership *membership = &scheduler->membership;
    if (worker->join->is_server || scheduler->phase != PHASE_RUNNING ||
        !scheduler->epochs.has_geometry || worker->ready_in == scheduler->epochs.number ||
        now < worker->standby.next_trial || ping(worker))
        return;
    Gs__Trial trial = GS__TRIAL__INIT;
    trial.number = worker->standby.trial = ++scheduler->trial_count;
    trial.node = worker->join->node;
    worker->standby.next_trial = now + timing_retry(scheduler->settings->timeout);
    for (uint32_t rank = 0; rank < membership_worker_count(membership); rank++) {
        if (ping(membership->nodes[rank])) {
            session_send(&membership->nodes[rank]->session, ENVELOPE(TRIAL, trial, &trial));
            return;
        }
    }
}

enum status loss_hear_trial(struct scheduler *scheduler, const struct peer *reporter,
                            const Gs__Trial *trial, double now, struct error *error)
{
    for (struct peer *peer = scheduler->membership.newest; peer && trial->was_refused;
         peer = peer->older) {
        if (peer->join->is_server || peer->standby.trial != trial->number || ping(peer))
            continue;
        error_set(
            error, STATUS_PEER,
            "%s was lost: its connection closed, and %s finds that nothing listens there any more",
            peer->label, reporter->label);
        error->link_fault.kind = LINK_FAULT_REFUSED;
        return settle(scheduler, peer, now, error);
    }
    return STATUS_OK;
}

enum status loss_tick(struct scheduler *scheduler, double now, struct error *error)
{
    uint32_t generation = scheduler->epochs.generation; /* a new one has another list */
    for (struct peer *peer = scheduler->membership.newest, *older;
         peer && generation == scheduler->epochs.generation; peer = older) {
        older = peer->older;
        look_for(scheduler, peer, now);
        TRY(pursue_inquiry(scheduler, peer, now, error));
        if (!peer->stands_by && !peer->farewell)
            TRY(check_silence(scheduler, peer, now, error));
    }
    return heal_if_due(scheduler, now, error);
}
