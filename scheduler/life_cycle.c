#include "scheduler/life_cycle.h"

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
        scheduler_send_end(scheduler, peer->token, verdict);
}

enum status scheduler_begin_epoch(struct scheduler *scheduler, const char *news,
                                  struct error *error)
{
    struct packed roster;
    TRY(epochs_begin(&scheduler->epochs, &scheduler->membership, news, &roster, error));
    scheduler->phase = PHASE_RUNNING;
    outbox_send_to_all(scheduler->outbox, &scheduler->membership, roster);
    return STATUS_OK;
}

enum status scheduler_change_servers(struct scheduler *scheduler, const char *news,
                                     struct error *error)
{
    uint32_t count = scheduler->membership.server_count;
    log_warning("%s; going on with %u server%s", news, count, count == 1 ? "" : "s");
    scheduler->servers_have_changed = true;
    return scheduler_begin_epoch(scheduler, news, error);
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
