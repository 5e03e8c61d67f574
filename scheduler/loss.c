#include "scheduler/loss.h"

#include <math.h>

/* For a worker whose connection has closed to show that it is alive. */
static const double ping_seconds = 1;

/* The server exits with the status of `cause`. */
static enum status dismiss_server(struct scheduler *scheduler, struct peer *server,
                                  struct error cause, struct error *error)
{
    struct error farewell = cause;
    error_prefix(&farewell, "the job goes on without this server, as ");
    scheduler_send_end(scheduler, server->token, &farewell);
    membership_remove_server(&scheduler->membership, server);
    return scheduler_change_servers(scheduler, cause.message, error);
}

enum status loss_settle(struct scheduler *scheduler, struct peer *peer, struct error *error)
{
    if (!peer->join->is_server || scheduler->phase != PHASE_RUNNING)
        return error->status;
    return dismiss_server(scheduler, peer, *error, error);
}

enum status loss_read_fault(const Gs__Fault *fault, struct error *error)
{
    error_set(error, message_status(fault->status), "%s", fault->message);
    error->link_fault = (struct link_fault){(enum link_fault_kind)fault->link_fault, fault->peer};
    return error->status;
}

/* A server that has never been reachable is a mistake in the set-up, and not a loss. */
static bool is_misplaced(const struct scheduler *scheduler, const struct error *cause)
{
    return cause->link_fault.kind == LINK_FAULT_UNMADE && scheduler->epochs.number == 1;
}

/* A connection that the worker's end seems to have closed may have been reset on the way. */
static enum status judge_link_fault(struct scheduler *scheduler, struct peer *reporter, double now,
                                    struct error *cause)
{
    struct peer *other = scheduler->membership.nodes[cause->link_fault.peer];
    bool dispensable = other->join->is_server && !is_misplaced(scheduler, cause);
    if (dispensable || !(other->join->is_server || reporter->join->is_server))
        return loss_settle(scheduler, other, cause);
    if (!other->inquiry.is_open || other->inquiry.epoch != scheduler->epochs.number) {
        other->inquiry = (struct inquiry){true, scheduler->epochs.number,
                                          other->join->is_server ? other : reporter, now, *cause};
        outbox_send(scheduler->outbox, other->token, EMPTY_ENVELOPE(PING, ping));
    }
    return STATUS_OK;
}

enum status loss_hear_ping(struct scheduler *scheduler, struct peer *peer, struct error *error)
{
    struct inquiry *inquiry = &peer->inquiry;
    bool is_current = inquiry->is_open && inquiry->epoch == scheduler->epochs.number;
    inquiry->is_open = false;
    if (!is_current)
        return STATUS_OK;
    *error = inquiry->cause;
    if (is_misplaced(scheduler, error))
        return error->status;
    if (error->link_fault.kind == LINK_FAULT_CLOSED)
        error_set(error, STATUS_PEER, "%s was cut off from %s: something reset their connection",
                  inquiry->server->label, peer->label);
    return loss_settle(scheduler, inquiry->server, error);
}

enum status loss_hear_fault(struct scheduler *scheduler, struct peer *peer, const Gs__Fault *fault,
                            double now, struct error *error)
{
    if (loss_read_fault(fault, error) == STATUS_OK)
        return STATUS_OK;
    if (fault->link_fault == LINK_FAULT_NONE) {
        /* What a server of the first line-up cannot do, the user would want to put right. */
        bool is_own = error->status != STATUS_MISMATCH && scheduler->servers_have_changed;
        return is_own || error->status == STATUS_ABORTED ? loss_settle(scheduler, peer, error)
                                                         : error->status;
    }
    /* Connections of an earlier epoch close as their owners move on, which is no fault. */
    if (scheduler->phase != PHASE_RUNNING || fault->epoch != scheduler->epochs.number ||
        fault->peer >= membership_size(&scheduler->membership))
        return STATUS_OK;
    return judge_link_fault(scheduler, peer, now, error);
}

static enum status check_peer(const struct scheduler *scheduler, const struct peer *peer,
                              double now, struct error *error)
{
    const struct inquiry *inquiry = &peer->inquiry;
    if (inquiry->is_open && inquiry->cause.link_fault.kind == LINK_FAULT_CLOSED &&
        now - fmax(inquiry->asked_at, scheduler->awake_since) > ping_seconds) {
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

enum status loss_check_liveness(struct scheduler *scheduler, double now, struct error *error)
{
    for (struct peer *peer = scheduler->membership.newest, *older; peer; peer = older) {
        older = peer->older;
        if (check_peer(scheduler, peer, now, error) != STATUS_OK)
            TRY(loss_settle(scheduler, peer, error));
    }
    return STATUS_OK;
}
