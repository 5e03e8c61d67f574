#include "scheduler/elastic/regrouping.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "scheduler/elastic/outside.h"
#include "scheduler/phrases.h"

/* The workers of the next generation. */
struct line_up {
    uint32_t kept_count, count; /* of machines: those that stay, and those with the newcomers */
    struct peer *workers[];
};

bool regrouping_is_possible(const struct scheduler *scheduler)
{
    return membership_is_elastic(&scheduler->membership) && scheduler->phase == PHASE_RUNNING &&
           scheduler->epochs.has_geometry;
}

static uint32_t least_machines(const struct scheduler *scheduler)
{
    return (uint32_t)scheduler->membership.wishes.min_machines;
}

/* All machines but those that are dismissed, and as many newcomers as fit. NULL without memory. */
static struct line_up *line_up(const struct scheduler *scheduler)
{
    const struct membership *membership = &scheduler->membership;
    uint32_t size = membership->local_size, most = (uint32_t)scheduler->settings->machine_count;
    struct line_up *next = calloc(1, sizeof *next + (size_t)most * size * sizeof(struct peer *));
    for (uint32_t rank = 0; next && rank < membership_worker_count(membership); rank += size) {
        if (!membership->nodes[rank]->farewell)
            memcpy(next->workers + next->kept_count++ * size, membership->nodes + rank,
                   size * sizeof(struct peer *));
    }
    if (next)
        next->count =
            next->kept_count + outside_gather(membership, next->workers + next->kept_count * size,
                                              most - next->kept_count);
    return next;
}

static void write_news(const struct scheduler *scheduler, const struct line_up *next,
                       const char *cause, char *news, size_t size)
{
    const struct membership *membership = &scheduler->membership;
    uint32_t joined = next->count - next->kept_count;
    news[0] = '\0';
    phrase_append(news, size, "%s", cause);
    if (joined > 0)
        phrase_append(news, size, "%s%s has joined", cause[0] ? ", and " : "",
                      membership->nodes[next->kept_count * membership->local_size]->label);
    if (joined > 1)
        phrase_append(news, size, ", with %u more machine%s", joined - 1, joined > 2 ? "s" : "");
    if (!news[0])
        phrase_append(news, size, "a newcomer was lost before it got its place");
}

static enum status begin_generation(struct scheduler *scheduler, const struct line_up *next,
                                    const char *cause, double since, struct error *error)
{
    struct membership *membership = &scheduler->membership;
    struct regrouping *regrouping = &scheduler->regrouping;
    char news[NEWS_SIZE];
    TRY(membership_reseat(membership, next->workers, next->count, error));
    TRY(links_renumber(&scheduler->epochs.links, membership, error));
    for (uint32_t rank = 0; rank < membership_worker_count(membership); rank++) {
        struct peer *worker = membership->nodes[rank];
        worker->has_left = worker->said_goodbye = false;
        worker->inquiry.is_open &= !worker->inquiry.ends_job_if_alive;
    }
    scheduler->goodbye_count = scheduler->healing.futile_count = 0;
    scheduler->epochs.generation = groups_start_over(&scheduler->groups);
    regrouping->is_agreed = regrouping->has_state = regrouping->has_invited = false;
    regrouping->at_commit_since = INFINITY;

    write_news(scheduler, next, cause, news, sizeof news);
    log_warning("%s; going on with %u worker machine%s%s", news, next->count,
                next->count > 1 ? "s" : "",
                next->count < least_machines(scheduler)
                    ? ", but only to save and wait, as that is under GRADSUM_MIN_WORKERS"
                    : "");
    status_query_note_change(&scheduler->status_query, news, since);
    return scheduler_begin_epoch(scheduler, news, 0, error);
}

/* Of two halves, this one goes on: a successor to the scheduler needs more than half. */
static enum status check_quorum(const struct scheduler *scheduler, const struct line_up *next,
                                const struct error *cause, struct error *error)
{
    const struct quorum *quorum = &scheduler->regrouping.quorum;
    uint32_t present =
        quorum_count_in(quorum, next->workers, next->kept_count, scheduler->membership.local_size);
    if (next->kept_count == 0)
        return FAIL(error, STATUS_PEER, "%s, and no worker is left", cause->message);
    if (2 * present < quorum->count)
        return FAIL(error, STATUS_PEER,
                    "%s, and only %u of %u worker machines are within reach; they stop, as the "
                    "others may be going on",
                    cause->message, present, quorum->count);
    return STATUS_OK;
}

/* A machine that has long been silent may have followed another scheduler before it died. What is
 * read just after a suspension may be as old as that was long. */
static bool was_surely_ours(const struct scheduler *scheduler, const struct peer *worker,
                            double now)
{
    return now - worker->last_heard < scheduler->settings->timeout &&
           now - scheduler->last_tick <= OVERSLEPT_SECONDS &&
           worker->last_heard > scheduler->awake_since + OVERSLEPT_SECONDS;
}

static enum status go_on_without(struct scheduler *scheduler, const struct peer *worker,
                                 bool is_gone, struct error cause, double now, struct error *error)
{
    const struct membership *membership = &scheduler->membership;
    struct peer **ranks = membership->nodes + worker->join->node->number - worker->join->local_rank;
    if (is_gone && was_surely_ours(scheduler, ranks[0], now))
        quorum_remove(&scheduler->regrouping.quorum, ranks[0]->join->node->id);
    scheduler->regrouping.follows_departure = cause.status == STATUS_OK;
    struct error farewell = cause;
    error_prefix(&farewell, "the job goes on without this machine, as ");
    for (uint32_t i = 0; i < membership->local_size; i++)
        TRY(outside_dismiss(scheduler, ranks[i], &farewell, error));

    struct line_up *next = line_up(scheduler);
    enum status status = next ? check_quorum(scheduler, next, &cause, error)
                              : FAIL_MEMORY(error, "the scheduler's list of nodes");
    if (status == STATUS_OK)
        status = begin_generation(scheduler, next, cause.message,
                                  is_gone ? now : fmin(worker->last_heard, now), error);
    free(next);
    return status;
}

enum status regrouping_begin(struct scheduler *scheduler, const char *cause, double since,
                             struct error *error)
{
    struct line_up *next = line_up(scheduler);
    enum status status = next ? begin_generation(scheduler, next, cause, since, error)
                              : FAIL_MEMORY(error, "the scheduler's list of nodes");
    free(next);
    return status;
}

enum status regrouping_expel(struct scheduler *scheduler, const struct peer *worker, bool is_gone,
                             double now, struct error *error)
{
    if (scheduler->membership.machine_count == 1)
        return error->status;
    return go_on_without(scheduler, worker, is_gone, *error, now, error);
}

enum status regrouping_hear_departure(struct scheduler *scheduler, struct peer *worker,
                                      const Gs__Goodbye *goodbye, double now, struct error *error)
{
    const struct membership *membership = &scheduler->membership;
    struct peer **ranks = membership->nodes + worker->join->node->number - worker->join->local_rank;
    worker->departs = true;
    scheduler->regrouping.commits = max_u64(scheduler->regrouping.commits, goodbye->commits);
    for (uint32_t i = 0; i < membership->local_size; i++) {
        if (!ranks[i]->departs)
            return STATUS_OK;
    }
    struct error cause;
    error_set(&cause, STATUS_OK, "%s has left", ranks[0]->label);
    if (membership->machine_count > 1)
        return go_on_without(scheduler, worker, true, cause, now, error);
    life_cycle_end(scheduler, &(struct error){STATUS_OK, .message = ""}, now);
    return STATUS_OK;
}

void regrouping_hear_ready(struct scheduler *scheduler, const Gs__Ready *ready)
{
    struct regrouping *regrouping = &scheduler->regrouping;
    if (ready->epoch != scheduler->epochs.number || regrouping->is_agreed)
        return;
    regrouping->commits = max_u64(regrouping->commits, ready->commits);
    regrouping->has_state |= ready->has_state;
}

static void tell_workers(const struct membership *membership, const Gs__Envelope *envelope)
{
    for (uint32_t rank = 0; rank < membership_worker_count(membership); rank++)
        session_send(&membership->nodes[rank]->session, envelope);
}

/* If the last workers with the state have left of their own accord, the job is simply over. */
static enum status end_without_state(struct scheduler *scheduler, double now, struct error *error)
{
    const struct membership *membership = &scheduler->membership;
    struct error cause;
    error_set(&cause, STATUS_PEER,
              "%s, and only newcomers are left, which do not have the job's state yet",
              scheduler->epochs.roster->news);
    if (!scheduler->regrouping.follows_departure)
        return FAIL(error, cause.status, "%s", cause.message);
    for (uint32_t rank = 0; rank < membership_worker_count(membership); rank++)
        TRY(outside_dismiss(scheduler, membership->nodes[rank], &cause, error));
    life_cycle_end(scheduler, &(struct error){STATUS_OK, .message = ""}, now);
    return STATUS_OK;
}

enum status regrouping_hear_all_ready(struct scheduler *scheduler, double now, struct error *error)
{
    struct regrouping *regrouping = &scheduler->regrouping;
    const struct membership *membership = &scheduler->membership;
    if (!regrouping_is_possible(scheduler) || regrouping->is_agreed)
        return STATUS_OK;
    if (!regrouping->has_state)
        return end_without_state(scheduler, now, error);
    regrouping->is_agreed = true;
    quorum_take(&regrouping->quorum, membership);
    for (uint32_t rank = 0; rank < membership_worker_count(membership); rank++) {
        membership->nodes[rank]->is_proven = true;
        membership->nodes[rank]->strikes = 0;
    }
    Gs__Generation agreement = GS__GENERATION__INIT;
    agreement.id = scheduler->epochs.generation;
    agreement.commits = regrouping->commits;
    tell_workers(membership, ENVELOPE(AGREEMENT, agreement, &agreement));
    return regrouping_tick(scheduler, now, error);
}

enum status regrouping_hear_at_commit(struct scheduler *scheduler, const Gs__Generation *generation,
                                      double now, struct error *error)
{
    struct regrouping *regrouping = &scheduler->regrouping;
    if (generation->id == scheduler->epochs.generation)
        regrouping->at_commit_since = fmin(regrouping->at_commit_since, now);
    return regrouping_tick(scheduler, now, error);
}

static enum status follow(struct scheduler *scheduler, const struct line_up *next, double now,
                          struct error *error)
{
    struct regrouping *regrouping = &scheduler->regrouping;
    double waited = now - fmax(regrouping->at_commit_since, scheduler->awake_since);
    if (waited >= 0 && next->count >= least_machines(scheduler))
        return begin_generation(scheduler, next, "", regrouping->at_commit_since, error);
    if (waited >= scheduler->settings->join_timeout)
        return FAIL(error, STATUS_TIMEOUT,
                    "the job has had %u of its GRADSUM_MIN_WORKERS=%u worker machines for %g s "
                    "(GRADSUM_JOIN_TIMEOUT)",
                    next->count, least_machines(scheduler), scheduler->settings->join_timeout);
    if (next->count > next->kept_count && !regrouping->has_invited) {
        Gs__Generation invitation = GS__GENERATION__INIT;
        invitation.id = scheduler->epochs.generation;
        regrouping->has_invited = true;
        tell_workers(&scheduler->membership, ENVELOPE(INVITATION, invitation, &invitation));
    }
    return STATUS_OK;
}

enum status regrouping_tick(struct scheduler *scheduler, double now, struct error *error)
{
    const struct regrouping *regrouping = &scheduler->regrouping;
    bool has_work = isfinite(regrouping->at_commit_since) ||
                    (scheduler->membership.outside && !regrouping->has_invited);
    if (!regrouping_is_possible(scheduler) || !regrouping->is_agreed || !has_work)
        return STATUS_OK;
    struct line_up *next = line_up(scheduler);
    enum status status = next ? follow(scheduler, next, now, error)
                              : FAIL_MEMORY(error, "the scheduler's list of nodes");
    free(next);
    return status;
}
