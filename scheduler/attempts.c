#include "scheduler/attempts.h"

#include "common/control/timing.h"

/* False if it has no connection. */
static bool ping(struct peer *peer)
{
    return session_send(&peer->session, EMPTY_ENVELOPE(PING, ping)) != SENDING_AWAITS_CONNECTION;
}

static void unseat(struct scheduler *scheduler, struct peer *peer, const struct error *cause)
{
    scheduler_send_end(scheduler, peer->token, cause);
    peer->is_unseated = true;
}

/* The attempt now counts from the first worker that is left, and ends if there is none. */
static void free_seats(struct scheduler *scheduler, const struct error *cause, double now)
{
    struct error error;
    if (membership_drop_unseated(&scheduler->membership, &error) != STATUS_OK) {
        life_cycle_end(scheduler, &error, now);
        return;
    }
    if (!scheduler->membership.first_worker) {
        life_cycle_end(scheduler, cause, now);
        return;
    }
    log_warning("%s; going on assembling", cause->message);
    scheduler->started_at = now;
    for (const struct peer *peer = scheduler->membership.newest; peer; peer = peer->older) {
        if (!peer->join->is_server)
            scheduler->started_at = fmin(scheduler->started_at, peer->joined_at);
    }
}

/* A closed connection alone may be a passing fault, but not if another node wants the place. */
static void unseat_disconnected(struct scheduler *scheduler, double now)
{
    struct error cause = {.status = STATUS_OK};
    for (struct peer *peer = scheduler->membership.newest; peer; peer = peer->older) {
        if (ping(peer))
            continue;
        error_set(&cause, STATUS_PEER, "%s was lost: its connection closed", peer->label);
        unseat(scheduler, peer, &cause);
    }
    if (cause.status != STATUS_OK)
        free_seats(scheduler, &cause, now);
}

static void unseat_silent(struct scheduler *scheduler, double now)
{
    double timeout = scheduler->settings->timeout;
    struct error cause = {.status = STATUS_OK};
    for (struct peer *peer = scheduler->membership.newest; peer; peer = peer->older) {
        if (now - fmax(peer->last_heard, scheduler->awake_since) <=
            timing_longest_silence(timeout, peer->join->heartbeat_interval))
            continue;
        error_set(&cause, STATUS_PEER, "%s was lost: silent for %g s (GRADSUM_TIMEOUT)",
                  peer->label, timeout);
        unseat(scheduler, peer, &cause);
    }
    if (cause.status != STATUS_OK)
        free_seats(scheduler, &cause, now);
}

/* A worker whose host has died keeps its connection. Of two for one seat, the later is likelier to
 * be of the present attempt. */
static void unseat_rival(struct scheduler *scheduler, const Gs__Join *join, double now)
{
    struct peer *rival = membership_find_rival(&scheduler->membership, join);
    if (!rival)
        return;
    struct error cause;
    error_set(&cause, STATUS_SETTING,
              "%s was replaced by a later worker (host %.80s) that also has DMLC_WORKER_ID=%d and "
              "local rank %u",
              rival->label, join->node->host, join->machine, join->local_rank);
    unseat(scheduler, rival, &cause);
    free_seats(scheduler, &cause, now);
}

static void clear_leftovers(struct scheduler *scheduler, const Gs__Join *join, double now)
{
    unseat_disconnected(scheduler, now);
    if (scheduler->phase == PHASE_ENDED || join->is_server)
        return;
    enum origin origin = membership_origin(&scheduler->membership, join);
    if (origin == ORIGIN_THIS_ATTEMPT)
        unseat_rival(scheduler, join, now);
    if (origin != ORIGIN_LATER_ATTEMPT)
        return;
    struct error verdict;
    error_set(&verdict, STATUS_PEER,
              "a worker (host %.80s) has begun a later attempt, with GRADSUM_RESTART_COUNT=%u",
              join->node->host, join->attempt - 1);
    life_cycle_end(scheduler, &verdict, now);
}

/* If all workers die at once, no node may be left that has a connection to report. */
static void end_if_deserted(struct scheduler *scheduler, double now)
{
    const struct membership *membership = &scheduler->membership;
    for (uint32_t rank = 0; rank < membership_worker_count(membership); rank++) {
        if (ping(membership->nodes[rank]))
            return;
    }
    struct error verdict;
    error_set(&verdict, STATUS_PEER,
              "every worker's connection has closed, and another worker has come");
    life_cycle_end(scheduler, &verdict, now);
}

const char *attempts_make_way(struct scheduler *scheduler, const Gs__Join *join, double now)
{
    const struct membership *membership = &scheduler->membership;
    if (!membership_may_ever_admit(membership, join))
        return NULL;
    if (!scheduler->has_begun)
        return join->is_server ? "the first worker of the next attempt" : NULL;
    if (scheduler->phase == PHASE_ASSEMBLING && !membership_has_seat_for(membership, join))
        clear_leftovers(scheduler, join, now);
    if (scheduler->phase == PHASE_RUNNING && !join->is_server)
        end_if_deserted(scheduler, now);
    if (scheduler->phase == PHASE_ENDED)
        return "the scheduler to end the previous attempt";

    struct error ignored;
    enum origin origin = membership_origin(membership, join);
    if (origin == ORIGIN_EARLIER_ATTEMPT)
        return NULL;
    if (origin != ORIGIN_THIS_ATTEMPT)
        return "the end of another job or attempt, which the scheduler is serving";
    bool is_open = scheduler->phase == PHASE_RUNNING
                       ? join->is_server || membership_is_elastic(membership)
                       : !membership_is_complete(membership);
    if (is_open && membership_screen(membership, join, &ignored) == STATUS_OK)
        return NULL;
    return "the end of the present attempt, which has no place for this node";
}

/* A dead node must not start the job, or its successor would find the living ones taken. */
static bool all_are_alive(struct scheduler *scheduler)
{
    const struct membership *membership = &scheduler->membership;
    bool all_have_answered = true;
    for (struct peer *peer = membership->newest; peer; peer = peer->older) {
        if (peer->last_heard >= scheduler->seated_at)
            continue;
        ping(peer);
        all_have_answered = false;
    }
    return all_have_answered;
}

enum status attempts_tick(struct scheduler *scheduler, double now, struct error *error)
{
    unseat_silent(scheduler, now);
    if (scheduler->phase == PHASE_ENDED || !membership_is_complete(&scheduler->membership) ||
        !all_are_alive(scheduler))
        return STATUS_OK;
    return life_cycle_start(scheduler, error);
}
