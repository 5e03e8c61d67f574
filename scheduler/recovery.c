#include "scheduler/recovery.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/control/timing.h"
#include "common/sum/scramble.h"
#include "scheduler/elastic/outside.h"
#include "scheduler/elastic/regrouping.h"
#include "scheduler/standby.h"
#include "scheduler/transport.h"

static const double trial_period = 0.1;

/* ---- Nodes that come ---- */

/* Until the end no node has a seat, so all are admitted as latecomers are. */
static enum status begin(struct scheduler *scheduler, double now, struct error *error)
{
    struct recovery *recovery = &scheduler->recovery;
    struct membership *membership = &scheduler->membership;
    struct epochs *epochs = &scheduler->epochs;
    if (!(recovery->recalled = recovery->own.recall(recovery->own.owner, &recovery->was_agreed)))
        return FAIL_MEMORY(error, "the roster");
    const Gs__Roster *roster = recovery->recalled->roster;
    TRY(roster_read(roster, recovery->own.id, &recovery->roster, error));
    if (!(recovery->ranks = calloc(roster->n_nodes, sizeof *recovery->ranks)))
        return FAIL_MEMORY(error, "the roster");
    recovery->backlog = FIFO_OF(struct held_message);
    recovery->began_at = now;
    scheduler->phase = PHASE_RECOVERING;

    membership->servers_ever = membership->server_count;
    for (size_t i = roster_worker_count(recovery->roster); i < roster->n_nodes; i++)
        membership->servers_ever =
            (uint32_t)max_u64(membership->servers_ever, roster->nodes[i]->number + 1);
    membership->machine_count = membership->server_count = 0;
    membership->wishes.min_machines = roster->geometry->min_machines;
    epochs->job = scramble(roster->job + recovery->own.id);
    epochs->ticket = roster->ticket;
    epochs->generation = scheduler->groups.job.id = roster->generation;
    epochs->geometry = *roster->geometry;
    epochs->round_trip = roster->round_trip;
    epochs->has_geometry = epochs->has_worked = true;
    epochs->has_measured = roster->nodes[0]->link_rate > 0;
    return STATUS_OK;
}

/* The node's place in the roster, or the number of nodes there. */
static uint32_t place_of(const struct recovery *recovery, const Gs__Join *join)
{
    const struct roster *roster = recovery->roster;
    uint32_t place = join->is_server ? roster_worker_count(roster) : 0;
    uint32_t end = join->is_server ? roster->node_count : roster_worker_count(roster);
    while (place < end && roster->nodes[place].id != join->node->id)
        place++;
    return place < end ? place : roster->node_count;
}

static enum status admit(struct scheduler *scheduler, uint64_t token, Gs__Envelope *envelope,
                         double now, struct error *error)
{
    struct recovery *recovery = &scheduler->recovery;
    struct membership *membership = &scheduler->membership;
    const Gs__Join *join = envelope->join;
    uint32_t place = place_of(recovery, join), size = recovery->roster->local_size;
    bool is_known = place < recovery->roster->node_count;
    if (!join->is_server && !(is_known && !recovery->ranks[place].peer &&
                              join->local_size == size && join->local_rank == place % size))
        return FAIL(error, STATUS_PEER, "the job has gone on without this machine");
    struct peer *earlier = membership_find_server(membership, join->node->id);
    if (earlier)
        membership_forget(membership, earlier);
    TRY(membership_admit(membership, token, envelope, now, error));

    struct peer *peer = membership_find(membership, token);
    scheduler->epochs.number = (uint32_t)max_u64(scheduler->epochs.number, join->resumption->epoch);
    scheduler->groups.last_id =
        (uint32_t)max_u64(scheduler->groups.last_id, join->resumption->generation);
    if (!is_known)
        return STATUS_OK;
    const Gs__Node *before = recovery->recalled->roster->nodes[place];
    peer_renumber(peer, before->number);
    peer->has_served = true;
    peer->is_waiting = false;
    join->node->uses_rdma = before->uses_rdma;
    join->node->is_newcomer = before->is_newcomer;
    join->node->link_rate = before->link_rate;
    membership->servers_ever -= join->is_server;
    recovery->ranks[place].peer = peer;
    recovery->ranks[place].has_restated = join->is_server;
    if (place == recovery->roster->self)
        recovery->resumption = join->resumption;
    return STATUS_OK;
}

enum status recovery_hear_join(struct scheduler *scheduler, uint64_t token, Gs__Envelope *envelope,
                               double now, struct error *error)
{
    const Gs__Join *join = envelope->join;
    TRY(membership_screen(&scheduler->membership, join, error));
    if (scheduler->phase == PHASE_DEPUTY && join->node->id == scheduler->recovery.own.id)
        TRY(begin(scheduler, now, error));
    if (scheduler->phase == PHASE_RECOVERING &&
        join->resumption->ticket == scheduler->epochs.ticket)
        return admit(scheduler, token, envelope, now, error);
    outbox_send(scheduler->outbox, token,
                ENVELOPE(HEARTBEAT, heartbeat, &(Gs__Heartbeat)GS__HEARTBEAT__INIT));
    message_free(envelope);
    return STATUS_OK;
}

static enum status hold(struct recovery *recovery, const struct peer *peer,
                        const Gs__Envelope *envelope, struct error *error)
{
    struct packed packed = message_pack(envelope);
    Gs__Envelope *copy =
        packed.bytes ? gs__envelope__unpack(NULL, packed.size, packed.bytes) : NULL;
    struct held_message *held = copy ? fifo_push(&recovery->backlog) : NULL;
    free(packed.bytes);
    if (!held) {
        message_free(copy);
        return FAIL_MEMORY(error, "what the workers restate");
    }
    *held = (struct held_message){peer->token, copy};
    return STATUS_OK;
}

enum status recovery_hear(struct scheduler *scheduler, struct peer *peer,
                          const Gs__Envelope *envelope, struct error *error)
{
    struct recovery *recovery = &scheduler->recovery;
    switch (envelope->body_case) {
    case GS__ENVELOPE__BODY_TRIAL:
        if (!peer->join->is_server && envelope->trial->number < recovery->roster->node_count) {
            struct returner *rank = &recovery->ranks[envelope->trial->number];
            rank->has_exited |= envelope->trial->was_refused;
            rank->had_no_say |= envelope->trial->was_refused && recovery->resumption &&
                                peer->last_heard < recovery->resumption->lease_ends_at;
            rank->next_trial = peer->last_heard + trial_period;
        }
        return STATUS_OK;
    case GS__ENVELOPE__BODY_RESTATED:
        if (!peer->join->is_server)
            recovery->ranks[peer->join->node->number].has_restated = true;
        scheduler->groups.last_id =
            (uint32_t)max_u64(scheduler->groups.last_id, envelope->restated->last_group);
        return hold(recovery, peer, envelope, error);
    case GS__ENVELOPE__BODY_GOODBYE:
        peer->said_goodbye |= envelope->goodbye->group == scheduler->groups.job.id;
        return hold(recovery, peer, envelope, error);
    case GS__ENVELOPE__BODY_GROUP_JOIN:
    case GS__ENVELOPE__BODY_DECLARE:
    case GS__ENVELOPE__BODY_LEAVING:
    case GS__ENVELOPE__BODY_AT_COMMIT:
    case GS__ENVELOPE__BODY_FAULT:
        return hold(recovery, peer, envelope, error);
    default:
        return STATUS_OK;
    }
}

/* ---- Machines that do not ---- */

enum presence {
    PRESENCE_WHOLE,
    PRESENCE_AWAITED,
    PRESENCE_EXITED,
};

/* `*missing` becomes one of its ranks that has not come. */
static enum presence presence_of(const struct recovery *recovery, uint32_t machine,
                                 uint32_t *missing)
{
    enum presence presence = PRESENCE_WHOLE;
    uint32_t size = recovery->roster->local_size;
    for (uint32_t rank = machine * size; rank < (machine + 1) * size && presence != PRESENCE_EXITED;
         rank++) {
        if (recovery->ranks[rank].has_restated)
            continue;
        presence = recovery->ranks[rank].has_exited ? PRESENCE_EXITED : PRESENCE_AWAITED;
        *missing = rank;
    }
    return presence;
}

/* A server that comes later only has to be tried as a newcomer is. */
static bool is_awaited(const struct scheduler *scheduler, uint32_t place, double waited)
{
    const struct recovery *recovery = &scheduler->recovery;
    const struct settings *settings = scheduler->settings;
    uint32_t missing;
    if (recovery->ranks[place].has_restated || recovery->ranks[place].has_exited)
        return false;
    if (place >= roster_worker_count(recovery->roster))
        return waited <= timing_longest_silence(settings->timeout, settings->heartbeat_interval) -
                             settings->timeout;
    assert(recovery->roster->local_size > 0);
    return waited <= timing_longest_silence(settings->timeout, settings->heartbeat_interval) &&
           presence_of(recovery, place / recovery->roster->local_size, &missing) ==
               PRESENCE_AWAITED;
}

/* Its own worker tries the ports of those that are missing. */
static bool awaits_any(struct scheduler *scheduler, double now)
{
    struct recovery *recovery = &scheduler->recovery;
    bool awaits = false;
    for (uint32_t rank = 0; rank < recovery->roster->node_count; rank++) {
        struct returner *returner = &recovery->ranks[rank];
        if (!is_awaited(scheduler, rank, now - fmax(recovery->began_at, scheduler->awake_since)))
            continue;
        awaits = true;
        if (now < returner->next_trial || rank == recovery->roster->self)
            continue;
        Gs__Trial trial = GS__TRIAL__INIT;
        trial.number = rank;
        trial.node = recovery->recalled->roster->nodes[rank];
        returner->next_trial = INFINITY;
        session_send(&recovery->ranks[recovery->roster->self].peer->session,
                     ENVELOPE(TRIAL, trial, &trial));
    }
    return awaits;
}

/* With the workers of the whole machines, in their order. */
struct attendance {
    uint32_t machine_count;
    struct error absence; /* of the first that is not; STATUS_OK if all are */
    struct quorum latest,
        agreed; /* the roster's machines, and those that it names for want of agreement */
    struct peer *workers[];
};

static void take_attendance(const struct scheduler *scheduler, struct attendance *attendance)
{
    const struct recovery *recovery = &scheduler->recovery;
    const struct roster *roster = recovery->roster;
    const Gs__Roster *recalled = recovery->recalled->roster;
    for (size_t i = 0; !recovery->was_agreed && i < min_u64(recalled->n_quorum, MAX_MACHINES); i++)
        attendance->agreed.ids[attendance->agreed.count++] = recalled->quorum[i];
    for (uint32_t machine = 0, missing = 0; machine < roster->machine_count; machine++) {
        uint32_t first = machine * roster->local_size;
        enum presence presence = presence_of(recovery, machine, &missing);
        for (uint32_t i = 0; presence == PRESENCE_WHOLE && i < roster->local_size; i++)
            attendance->workers[attendance->machine_count * roster->local_size + i] =
                recovery->ranks[first + i].peer;
        attendance->machine_count += presence == PRESENCE_WHOLE;
        if (presence == PRESENCE_EXITED && recovery->ranks[missing].had_no_say)
            quorum_remove(&attendance->agreed, roster->nodes[first].id);
        else
            attendance->latest.ids[attendance->latest.count++] = roster->nodes[first].id;
        if (presence != PRESENCE_WHOLE && attendance->absence.status == STATUS_OK)
            error_set(&attendance->absence, STATUS_PEER, "%.250s; %s was lost too: %s",
                      recovery->resumption->cause, roster->nodes[missing].label,
                      presence == PRESENCE_EXITED ? "it refuses connections" : "it is silent");
    }
}

static enum status check_majority(const struct scheduler *scheduler,
                                  const struct attendance *attendance, const struct quorum *quorum,
                                  struct error *error)
{
    uint32_t present = quorum_count_in(quorum, attendance->workers, attendance->machine_count,
                                       scheduler->recovery.roster->local_size);
    if (2 * present > quorum->count)
        return STATUS_OK;
    return FAIL(error, STATUS_PEER,
                "%s, and only %u of %u worker machines are within reach; they stop, as the others "
                "may be going on",
                attendance->absence.status == STATUS_OK ? scheduler->recovery.resumption->cause
                                                        : attendance->absence.message,
                present, quorum->count);
}

/* ---- Taking over ---- */

/* Servers of the roster get their shares back at once. Any other is tried first, as a newcomer is.
 */
static enum status seat(struct scheduler *scheduler, const struct attendance *attendance,
                        double now, struct error *error)
{
    struct membership *membership = &scheduler->membership;
    const struct roster *roster = scheduler->recovery.roster;
    uint64_t min_machines = membership->wishes.min_machines;
    assert(attendance->workers[0]); /* a majority is present */
    membership->wishes = *attendance->workers[0]->join->wishes;
    membership->wishes.min_machines = min_machines;
    membership->wishes.max_staleness = roster->geometry.max_staleness;
    TRY(membership_reseat(membership, attendance->workers, attendance->machine_count, error));
    for (uint32_t place = roster_worker_count(roster); place < roster->node_count; place++) {
        struct peer *server = membership_find_server(membership, roster->nodes[place].id);
        if (server && server->stands_by)
            TRY(membership_enlist(membership, server, error));
    }
    for (struct peer *server = membership->standing_by; server; server = server->older) {
        transport_follow(membership, server);
        standby_begin(server, "", now);
    }
    for (uint32_t seat = 0; seat < membership_size(membership); seat++) {
        struct peer *peer = membership->nodes[seat];
        TRY(links_attach(&scheduler->epochs.links, membership, peer, error));
        peer->link->rate = fmin(fmax(peer->join->node->link_rate, 0), MAX_RATE);
        peer->link->changed_at = now;
        peer->said_goodbye = false; /* the backlog says it again */
    }
    for (struct peer *worker = membership->outside; worker; worker = worker->older)
        TRY(outside_dismiss(scheduler, worker, &attendance->absence, error));
    return STATUS_OK;
}

static bool have_all_finished(const struct scheduler *scheduler)
{
    const struct peer *worker = scheduler->membership.outside;
    while (worker && worker->said_goodbye)
        worker = worker->older;
    return !worker;
}

/* A generation that this worker never heard of was not agreed, but those who did have left this
 * one. */
static bool knows_latest_generation(const struct scheduler *scheduler,
                                    const struct attendance *attendance)
{
    for (uint32_t rank = 0;
         rank < attendance->machine_count * scheduler->recovery.roster->local_size; rank++) {
        if (attendance->workers[rank]->join->resumption->generation > scheduler->epochs.generation)
            return false;
    }
    return true;
}

static enum status take_over(struct scheduler *scheduler, struct attendance *attendance, double now,
                             struct error *error)
{
    struct recovery *recovery = &scheduler->recovery;
    bool is_elastic = membership_is_elastic(&scheduler->membership);
    take_attendance(scheduler, attendance);
    bool is_whole = attendance->absence.status == STATUS_OK;

    /* The others may have heard the old scheduler's last word, and exited. */
    if (!is_whole && have_all_finished(scheduler)) {
        life_cycle_end(scheduler, &(struct error){STATUS_OK, .message = ""}, now);
        return STATUS_OK;
    }
    if (!is_whole && !is_elastic)
        return FAIL(error, STATUS_PEER, "%s", attendance->absence.message);
    TRY(check_majority(scheduler, attendance, &attendance->latest, error));
    if (attendance->agreed.count > 0)
        TRY(check_majority(scheduler, attendance, &attendance->agreed, error));

    char news[NEWS_SIZE];
    snprintf(news, sizeof news, "%.360s; %s has taken over",
             is_whole ? recovery->resumption->cause : attendance->absence.message,
             roster_own_label(recovery->roster));
    TRY(seat(scheduler, attendance, now, error));
    scheduler->regrouping.quorum =
        attendance->agreed.count > 0 ? attendance->agreed : attendance->latest;
    scheduler->servers_have_changed = recovery->has_taken_over = true;
    if (!is_whole || !knows_latest_generation(scheduler, attendance))
        return regrouping_begin(scheduler, news, recovery->began_at, error);
    log_warning("%s", news);
    status_query_note_change(&scheduler->status_query, news, recovery->began_at);
    return scheduler_begin_epoch(scheduler, news, 0, error);
}

enum status recovery_advance(struct scheduler *scheduler, double now, struct error *error)
{
    struct recovery *recovery = &scheduler->recovery;
    if (!recovery->resumption)
        return FAIL(error, STATUS_PEER, "the scheduler was lost, and %s could not take over",
                    roster_own_label(recovery->roster));
    if (awaits_any(scheduler, now))
        return STATUS_OK;
    struct attendance *attendance = calloc(
        1, sizeof *attendance + roster_worker_count(recovery->roster) * sizeof(struct peer *));
    if (!attendance)
        return FAIL_MEMORY(error, "the scheduler's list of nodes");
    enum status status = take_over(scheduler, attendance, now, error);
    free(attendance);
    return status;
}

void recovery_free(struct recovery *recovery)
{
    for (struct held_message *held; (held = fifo_front(&recovery->backlog));
         fifo_pop(&recovery->backlog))
        message_free(held->envelope);
    fifo_free(&recovery->backlog);
    free(recovery->ranks);
    roster_free(recovery->roster);
    message_free(recovery->recalled);
}
