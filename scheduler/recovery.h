/* How a deputy takes over. It begins when its own worker comes, whose latest roster says who is in
 * the job. The other nodes come as they notice the loss, and the workers restate their groups and
 * tensor names. Their data flows all the while.
 *
 * It is over once every machine has come, is known to have exited, or has had GRADSUM_TIMEOUT. With
 * all of them, the job goes on in a new epoch. Without, an elastic job regroups if it has a quorum.
 */
#pragma once

#include "scheduler/life_cycle.h"

/* For a Join with a resumption. Unless it fails, it takes over the envelope, and the node is
 * admitted or has been told to wait. */
enum status recovery_hear_join(struct scheduler *scheduler, uint64_t token, Gs__Envelope *envelope,
                               double now, struct error *error);

/* For any other news from a node that has come. It keeps copies of what must wait. */
enum status recovery_hear(struct scheduler *scheduler, struct peer *peer,
                          const Gs__Envelope *envelope, struct error *error);

/* When it has put the scheduler in PHASE_RUNNING, the caller dispatches the backlog. */
enum status recovery_advance(struct scheduler *scheduler, double now, struct error *error);

void recovery_free(struct recovery *recovery);
