/* Servers that have no share for now. Each is tried in the background by every machine, again and
 * again, so that the job pauses only for one that works. */
#pragma once

#include "scheduler/life_cycle.h"

/* Tells a server that has just begun to stand by. `cause` is empty for a newcomer. */
void standby_begin(struct peer *server, const char *cause, double first_trial);

/* Starts the trials that are due, and forgets servers that have long been silent. */
void standby_tick(struct scheduler *scheduler, double now);

enum status standby_hear_trial(struct scheduler *scheduler, const struct peer *worker,
                               const Gs__Trial *trial, double now, struct error *error);

/* Gives a seat to those that were only waiting for their links' rates. */
enum status standby_seat_measured(struct scheduler *scheduler, double now, struct error *error);
