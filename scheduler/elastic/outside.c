#include "scheduler/elastic/outside.h"

#include <math.h>
#include <stdlib.h>

/* A newcomer that has died would only cost the job a pause. */
static bool is_present(struct peer *peer)
{
    return peer->is_waiting &&
           session_send(&peer->session, EMPTY_ENVELOPE(PING, ping)) != SENDING_AWAITS_CONNECTION;
}

static bool gather_machine(const struct membership *membership, struct peer *first,
                           struct peer **ranks)
{
    uint32_t found = 1;
    memset(ranks, 0, membership->local_size * sizeof *ranks);
    ranks[0] = first;
    for (struct peer *peer = membership->outside; peer; peer = peer->older) {
        struct peer **rank = &ranks[peer->join->local_rank];
        if (!*rank && joins_share_machine(peer->join, first->join) && is_present(peer)) {
            *rank = peer;
            found++;
        }
    }
    return found == membership->local_size;
}

static bool has_machine(struct peer *const *workers, uint32_t count, const struct peer *first)
{
    while (count > 0 && !joins_share_machine(workers[count - 1]->join, first->join))
        count--;
    return count > 0;
}

uint32_t outside_gather(const struct membership *membership, struct peer **workers, uint32_t most)
{
    uint32_t count = 0, size = membership->local_size;
    for (struct peer *peer = membership->outside; peer && count < most; peer = peer->older) {
        count += peer->join->local_rank == 0 && !has_machine(workers, count * size, peer) &&
                 is_present(peer) && gather_machine(membership, peer, workers + count * size);
    }
    return count;
}

enum status outside_dismiss(struct scheduler *scheduler, struct peer *worker,
                            const struct error *verdict, struct error *error)
{
    if (!(worker->farewell = malloc(sizeof *verdict)))
        return FAIL_MEMORY(error, "the scheduler's list of nodes");
    *worker->farewell = *verdict;
    worker->is_waiting = false;
    scheduler_send_end(scheduler, worker->token, verdict);
    return STATUS_OK;
}

void outside_hear_dismissed(struct scheduler *scheduler, struct peer *worker,
                            const Gs__Envelope *envelope)
{
    worker->heard_end |= envelope->body_case == GS__ENVELOPE__BODY_HEARD_END;
    if (!worker->heard_end)
        scheduler_send_end(scheduler, worker->token, worker->farewell);
}

const char *outside_describe_wait(const struct membership *membership)
{
    return membership->machine_count < (uint32_t)membership->settings->machine_count
               ? "the job's next commit, or for other replacements"
               : "a place in the job, which has all of its DMLC_NUM_WORKER machines";
}

/* One that was only stopped or cut off should still learn why it was dismissed. */
void outside_tick(struct scheduler *scheduler, double now)
{
    const struct settings *settings = scheduler->settings;
    for (struct peer *peer = scheduler->membership.outside, *older; peer; peer = older) {
        older = peer->older;
        double silence = now - fmax(peer->last_heard, scheduler->awake_since);
        if (peer->heard_end || silence > fmax(settings->join_timeout, 2 * settings->timeout))
            membership_forget(&scheduler->membership, peer);
    }
}
