/* What a persistent scheduler does so that no attempt gets in the way of the next. Each attempt has
 * a struct scheduler of its own, which begins with its first worker.
 *
 * A node that cannot join yet is told to wait. It asks again, so nothing is kept about it. Attempts
 * need not have numbers, so a seat may be held by what is left of one that was killed while it
 * assembled. Until the job runs, a lost node therefore only frees its seat. */
#pragma once

#include "scheduler/life_cycle.h"

/* Clears away what is left of earlier attempts. Gives words that follow "waiting for", or NULL if
 * the node can be admitted or refused now. */
const char *attempts_make_way(struct scheduler *scheduler, const Gs__Join *join, double now);

/* For an attempt that is assembling. Starts it once all seats are held by living nodes. */
enum status attempts_tick(struct scheduler *scheduler, double now, struct error *error);
