/* The scheduler as a state machine: it is handed the time and each message, and sends through a
 * outbox. It admits nodes, publishes rosters, gives groups and tensors their ids, watches for
 * silence and decides which losses the job outlives. No tensor data or partition ever passes
 * through it. */
#pragma once

#include "common/control/session.h"
#include "common/settings/settings.h"
#include "scheduler/own_worker.h"

struct scheduler;

enum status scheduler_create(const struct settings *settings, struct outbox outbox, double now,
                             struct scheduler **created, struct error *error);
void scheduler_destroy(struct scheduler *scheduler);

/* Makes a new scheduler one of a series on one port. It then waits for its first worker without a
 * deadline, and has nodes wait that may be of the next attempt. See attempts.h. */
void scheduler_persist(struct scheduler *scheduler);

/* Makes a new scheduler a worker's deputy, which does nothing until it takes over. See recovery.h.
 */
void scheduler_deputize(struct scheduler *scheduler, struct own_worker own);

/* Whether the job could go on if this scheduler were gone without a word. */
bool scheduler_may_be_succeeded(const struct scheduler *scheduler);

/* False unless it is a deputy that has taken over. `moved` borrows from it. */
bool scheduler_describe_move(const struct scheduler *scheduler, Gs__Moved *moved);

/* For a deputy's Moved. True if this scheduler was only waiting for that job, and has sent its
 * nodes on. It is of no more use then. */
bool scheduler_give_way(struct scheduler *scheduler, const Gs__Envelope *move);

/* Whether its job has begun, and has not ended. */
bool scheduler_is_busy(const struct scheduler *scheduler);

/* Takes over `envelope`. */
void scheduler_receive(struct scheduler *scheduler, uint64_t token, Gs__Envelope *envelope,
                       double now);

/* Checks the deadlines; call it several times a second. */
void scheduler_tick(struct scheduler *scheduler, double now);

/* Tells every node that the job is over. Only the first verdict counts. */
void scheduler_end(struct scheduler *scheduler, const struct error *verdict, double now);

/* True, with the verdict, once every node has heard it or has had its chance. */
bool scheduler_finished(const struct scheduler *scheduler, double now, struct error *verdict);

/* How many nodes the job has, as far as is known yet. */
uint32_t scheduler_expected_nodes(const struct scheduler *scheduler);

/* Where a node listens for data, or NULL if it is not in the job. */
const char *scheduler_address_of(const struct scheduler *scheduler, uint64_t token);
