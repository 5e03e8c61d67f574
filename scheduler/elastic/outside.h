/* The workers of an elastic job that have no seat: newcomers that wait for one, and those that the
 * job has gone on without, until they have heard so. */
#pragma once

#include "scheduler/life_cycle.h"

/* Adds the ranks of up to `most` machines whose processes are all waiting, and says how many. */
uint32_t outside_gather(const struct membership *membership, struct peer **workers, uint32_t most);

/* Gives the worker a verdict of its own. It is freed later, in outside_tick(). */
enum status outside_dismiss(struct scheduler *scheduler, struct peer *worker,
                            const struct error *verdict, struct error *error);

/* For a message from a worker that has been dismissed. */
void outside_hear_dismissed(struct scheduler *scheduler, struct peer *worker,
                            const Gs__Envelope *envelope);

/* Words that follow "waiting for". */
const char *outside_describe_wait(const struct membership *membership);

void outside_tick(struct scheduler *scheduler, double now);
