#include "scheduler/scheduler.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "scheduler/epoch/epochs.h"
#include "scheduler/reports/census.h"
#include "scheduler/reports/survey.h"
#include "scheduler/tensors.h"

static const double notice_period = 30;

/* How long the verdict is kept for nodes that have not confirmed it, or have not even joined. A
 * lost node never confirms it, and the job's next attempt may be waiting for the port. */
static const double farewell_seconds = 3;
static const double brief_farewell_seconds = 0.5;

/* For a worker whose connection has closed to show that it is alive. */
static const double roll_call_seconds = 1;

enum phase {
    PHASE_ASSEMBLING,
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
    struct epochs epochs;
    bool servers_have_changed;
    struct census census;
    struct survey survey;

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

/* Frees `packed`. */
static void send_to_all(struct scheduler *scheduler, struct packed packed)
{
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

static enum status begin_epoch(struct scheduler *scheduler, const char *news, struct error *error)
{
    struct packed roster;
    TRY(epochs_begin(&scheduler->epochs, &scheduler->membership, news, &roster, error));
    scheduler->phase = PHASE_RUNNING;
    send_to_all(scheduler, roster);
    return STATUS_OK;
}

static enum status change_servers(struct scheduler *scheduler, const char *news,
                                  struct error *error)
{
    uint32_t count = scheduler->membership.server_count;
    log_warning("%s; going on with %u server%s", news, count, count == 1 ? "" : "s");
    scheduler->servers_have_changed = true;
    return begin_epoch(scheduler, news, error);
}

/* The server exits with the status of `cause`. */
static enum status dismiss_server(struct scheduler *scheduler, struct peer *server,
                                  struct error cause, struct error *error)
{
    struct error farewell = cause;
    error_prefix(&farewell, "the job goes on without this server, as ");
    send_end(scheduler, server->token, &farewell);
    membership_remove_server(&scheduler->membership, server);
    return change_servers(scheduler, cause.message, error);
}

/* A job outlives any server once it has assembled, and nothing else. */
static enum status lose(struct scheduler *scheduler, struct peer *peer, struct error *error)
{
    if (!peer->join->is_server || scheduler->phase != PHASE_RUNNING)
        return error->status;
    return dismiss_server(scheduler, peer, *error, error);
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

static enum status welcome(struct scheduler *scheduler, struct error *error)
{
    const struct membership *membership = &scheduler->membership;
    if (scheduler->phase == PHASE_RUNNING) {
        char news[LABEL_SIZE + 16];
        snprintf(news, sizeof news, "%s has joined", membership->newest->label);
        return change_servers(scheduler, news, error);
    }
    if (!membership_is_complete(membership))
        return STATUS_OK;
    TRY(membership_check_addresses(membership, error));
    return begin_epoch(scheduler, "", error);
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
            membership_is_of_attempt(&scheduler->membership, envelope->join->attempt))
            send_end(scheduler, token, &scheduler->verdict);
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
        send_end(scheduler, token, &error);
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
        send_to_all(scheduler, message_pack(envelope));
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
        return lose(scheduler, peer, error);
    }
    peer->said_goodbye = true;
    if (++scheduler->goodbye_count == membership_worker_count(membership))
        scheduler_end(scheduler, &(struct error){STATUS_OK, .message = ""}, now);
    return STATUS_OK;
}

static enum status read_fault(const Gs__Fault *fault, struct error *error)
{
    error_set(error, message_status(fault->status), "%s", fault->message);
    error->breach = (struct breach){(enum breach_kind)fault->breach, fault->peer};
    return error->status;
}

/* A server that has never been reachable is a mistake in the set-up, and not a loss. */
static bool is_misplaced(const struct scheduler *scheduler, const struct error *cause)
{
    return cause->breach.kind == BREACH_UNMADE && scheduler->epochs.number == 1;
}

/* A connection that the worker's end seems to have closed may have been reset on the way. */
static enum status judge_breach(struct scheduler *scheduler, struct peer *reporter, double now,
                                struct error *cause)
{
    struct peer *other = scheduler->membership.nodes[cause->breach.peer];
    bool dispensable = other->join->is_server && !is_misplaced(scheduler, cause);
    if (dispensable || !(other->join->is_server || reporter->join->is_server))
        return lose(scheduler, other, cause);
    if (!other->inquiry.is_open || other->inquiry.epoch != scheduler->epochs.number) {
        other->inquiry = (struct inquiry){true, scheduler->epochs.number,
                                          other->join->is_server ? other : reporter, now, *cause};
        send_to(scheduler, other->token, EMPTY_ENVELOPE(ROLL_CALL, roll_call));
    }
    return STATUS_OK;
}

static enum status receive_roll_call(struct scheduler *scheduler, struct peer *peer,
                                     struct error *error)
{
    struct inquiry *inquiry = &peer->inquiry;
    bool is_current = inquiry->is_open && inquiry->epoch == scheduler->epochs.number;
    inquiry->is_open = false;
    if (!is_current)
        return STATUS_OK;
    *error = inquiry->cause;
    if (is_misplaced(scheduler, error))
        return error->status;
    if (error->breach.kind == BREACH_CLOSED)
        error_set(error, STATUS_PEER, "%s was cut off from %s: something reset their connection",
                  inquiry->server->label, peer->label);
    return lose(scheduler, inquiry->server, error);
}

static enum status receive_fault(struct scheduler *scheduler, struct peer *peer,
                                 const Gs__Fault *fault, double now, struct error *error)
{
    if (read_fault(fault, error) == STATUS_OK)
        return STATUS_OK;
    if (fault->breach == BREACH_NONE) {
        /* What a server of the first line-up cannot do, the user would want to put right. */
        bool is_own = error->status != STATUS_MISMATCH && scheduler->servers_have_changed;
        return is_own || error->status == STATUS_ABORTED ? lose(scheduler, peer, error)
                                                         : error->status;
    }
    /* Connections of an earlier epoch close as their owners move on, which is no fault. */
    if (scheduler->phase != PHASE_RUNNING || fault->epoch != scheduler->epochs.number ||
        fault->peer >= membership_size(&scheduler->membership))
        return STATUS_OK;
    return judge_breach(scheduler, peer, now, error);
}

static void receive_stall(struct scheduler *scheduler, const Gs__Stall *stall, double now)
{
    Gs__Census question = GS__CENSUS__INIT;
    if (scheduler->phase == PHASE_RUNNING && census_open(&scheduler->census, stall, now, &question))
        send_to_all(scheduler, message_pack(ENVELOPE(CENSUS, census, &question)));
}

static void return_clock_check(struct scheduler *scheduler, const struct peer *peer,
                               Gs__ClockCheck check, double now)
{
    check.answered_at = now;
    send_to(scheduler, peer->token, ENVELOPE(CLOCK_CHECK, clock_check, &check));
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
        return begin_epoch(scheduler, "", error);
    case GS__ENVELOPE__BODY_DECLARE:
        return receive_declare(scheduler, peer, envelope->declare, error);
    case GS__ENVELOPE__BODY_LEAVING:
        return receive_leaving(scheduler, envelope, error);
    case GS__ENVELOPE__BODY_GOODBYE:
        return receive_goodbye(scheduler, peer, now, error);
    case GS__ENVELOPE__BODY_ROLL_CALL:
        return receive_roll_call(scheduler, peer, error);
    case GS__ENVELOPE__BODY_FAULT:
        return receive_fault(scheduler, peer, envelope->fault, now, error);
    case GS__ENVELOPE__BODY_STALL:
        receive_stall(scheduler, envelope->stall, now);
        return STATUS_OK;
    case GS__ENVELOPE__BODY_CENSUS_ANSWER:
        census_note(&scheduler->census, peer, envelope->census_answer);
        return census_close_if_due(&scheduler->census, &scheduler->membership, now, error);
    case GS__ENVELOPE__BODY_ACTIVITY:
        survey_note(&scheduler->survey, peer, envelope->activity, now);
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
        survey_add_observer(&scheduler->survey, token, now);
    } else if (scheduler->phase == PHASE_ASSEMBLING &&
               envelope->body_case == GS__ENVELOPE__BODY_FAULT &&
               membership_is_of_attempt(&scheduler->membership, envelope->fault->attempt) &&
               read_fault(envelope->fault, &error) != STATUS_OK) {
        scheduler_end(scheduler, &error, now); /* a node that will never join */
    }
    message_free(envelope);
}

static enum status check_peer(const struct scheduler *scheduler, const struct peer *peer,
                              double now, struct error *error)
{
    const struct inquiry *inquiry = &peer->inquiry;
    if (inquiry->is_open && inquiry->cause.breach.kind == BREACH_CLOSED &&
        now - fmax(inquiry->asked_at, scheduler->awake_since) > roll_call_seconds) {
        *error = inquiry->cause;
        return error->status;
    }
    double timeout = fmax(fmin(scheduler->settings->timeout, peer->join->timeout),
                          2 * peer->join->heartbeat_interval);
    if (now - fmax(peer->last_heard, scheduler->awake_since) <= timeout)
        return STATUS_OK;
    return FAIL(error, STATUS_PEER, "%s was lost: silent for %g s (GRADSUM_TIMEOUT)", peer->label,
                timeout);
}

static enum status check_liveness(struct scheduler *scheduler, double now, struct error *error)
{
    for (struct peer *peer = scheduler->membership.newest, *older; peer; peer = older) {
        older = peer->older;
        if (check_peer(scheduler, peer, now, error) != STATUS_OK)
            TRY(lose(scheduler, peer, error));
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
    if (scheduler->phase == PHASE_ENDED)
        return;
    survey_tick(&scheduler->survey, now);
    if (check_liveness(scheduler, now, &error) != STATUS_OK ||
        check_assembly(scheduler, now, &error) != STATUS_OK ||
        census_close_if_due(&scheduler->census, &scheduler->membership, now, &error) != STATUS_OK)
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
        .survey = {&scheduler->membership, &scheduler->epochs, postman, .job_started_at = now},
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
