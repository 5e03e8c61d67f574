#include "scheduler/standby.h"

#include <stdio.h>

#include "common/control/timing.h"

/* For the queues of other traffic than the job's. */
static const double round_trip_allowance = 0.01;

static void tell(struct peer *server, const char *cause)
{
    Gs__Standby message = GS__STANDBY__INIT;
    message.cause = (char *)cause;
    session_send(&server->session, ENVELOPE(STANDBY, standby, &message));
    server->standby.was_told_why = cause[0];
}

void standby_begin(struct peer *server, const char *cause, double first_trial)
{
    server->standby = (struct standby){.next_trial = first_trial};
    server->inquiry.is_open = false;
    tell(server, cause);
}

static void start_trial(struct scheduler *scheduler, struct peer *server)
{
    const struct membership *membership = &scheduler->membership;
    Gs__Trial trial = GS__TRIAL__INIT;
    trial.number = server->standby.trial = ++scheduler->trial_count;
    trial.node = server->join->node;
    server->standby.trial_epoch = scheduler->epochs.number;
    server->standby.passed_count = 0;
    for (uint32_t machine = 0; machine < membership->machine_count; machine++)
        session_send(&membership->nodes[machine * membership->local_size]->session,
                     ENVELOPE(TRIAL, trial, &trial));
}

/* A new epoch cancels the workers' tries. */
static bool is_on_trial(const struct scheduler *scheduler, const struct peer *server)
{
    return server->standby.trial && server->standby.trial_epoch == scheduler->epochs.number;
}

/* A trial waits for a sign of life, since the server may have died. */
void standby_tick(struct scheduler *scheduler, double now)
{
    for (struct peer *server = scheduler->membership.standing_by, *older; server; server = older) {
        older = server->older;
        double silence = now - fmax(server->last_heard, scheduler->awake_since);
        if (silence > fmax(scheduler->settings->join_timeout, scheduler->settings->timeout))
            membership_forget(&scheduler->membership, server);
        else if (!is_on_trial(scheduler, server) && !server->standby.awaits_gauge &&
                 server->last_heard >= server->standby.next_trial)
            start_trial(scheduler, server);
    }
}

static void note_failure(const struct scheduler *scheduler, struct peer *server,
                         const struct peer *worker, const char *failure, double now)
{
    struct error cause;
    server->standby.trial = 0;
    server->standby.next_trial = now + timing_retry(scheduler->settings->timeout);
    if (server->standby.was_told_why)
        return;
    error_set(&cause, STATUS_PEER, "%s %s", worker->label, failure);
    log_warning("%s; going on without it for now", cause.message);
    tell(server, cause.message);
}

/* A window cannot outgrow the buffers that were made at the start. A server whose answers take
 * longer than it lasts would slow the whole job. The words follow the worker's label. */
static enum status check_trial(const struct epochs *epochs, const struct peer *server,
                               const Gs__Trial *trial, struct error *error)
{
    if (trial->failure[0])
        return FAIL(error, STATUS_PEER, "%s", trial->failure);
    double covered = (double)epochs->roster->window_bytes / epochs->pace + round_trip_allowance;
    if (epochs->has_geometry && !server->has_served && trial->round_trip > covered)
        return FAIL(error, STATUS_PEER,
                    "has a round trip of %.0f ms to %s, which is too long for this job's window; "
                    "start such a server with the job, or raise GRADSUM_WINDOW_BYTES",
                    trial->round_trip * 1e3, server->label);
    return STATUS_OK;
}

static enum status seat(struct scheduler *scheduler, struct peer *server, double now,
                        struct error *error)
{
    char news[LABEL_SIZE + 16];
    snprintf(news, sizeof news, "%s %s", server->label,
             server->has_served ? "is back" : "has joined");
    server->last_heard = now;
    TRY(membership_enlist(&scheduler->membership, server, error));
    return scheduler_change_servers(scheduler, news, error);
}

enum status standby_seat_measured(struct scheduler *scheduler, double now, struct error *error)
{
    for (struct peer *server = scheduler->membership.standing_by, *older; server; server = older) {
        older = server->older;
        if (server->standby.awaits_gauge && server->link->rate > 0)
            TRY(seat(scheduler, server, now, error));
    }
    return STATUS_OK;
}

enum status standby_hear_trial(struct scheduler *scheduler, const struct peer *worker,
                               const Gs__Trial *trial, double now, struct error *error)
{
    struct membership *membership = &scheduler->membership;
    struct peer *server = membership->standing_by;
    while (server && !(server->standby.trial && server->standby.trial == trial->number))
        server = server->older;
    if (!server)
        return STATUS_OK;
    struct error failure;
    if (check_trial(&scheduler->epochs, server, trial, &failure) != STATUS_OK) {
        note_failure(scheduler, server, worker, failure.message, now);
        return STATUS_OK;
    }
    if (++server->standby.passed_count < membership->machine_count)
        return STATUS_OK;

    struct epochs *epochs = &scheduler->epochs;
    server->standby.trial = 0;
    TRY(links_attach(&epochs->links, membership, server, error));
    server->standby.awaits_gauge =
        epochs->has_geometry && !epochs->links.is_one_host && server->link->rate == 0;
    return server->standby.awaits_gauge ? STATUS_OK : seat(scheduler, server, now, error);
}
