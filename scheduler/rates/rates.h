/* Keeps the shares in step with the links. All are measured before the job starts, and a new one
 * before its server gets a seat. While the job runs, all are measured again if it falls behind its
 * plan, and a slow one from time to time, since nothing else would show that it has recovered. */
#pragma once

#include "scheduler/life_cycle.h"

/* Every node has made the first connections of an epoch that only measures. */
enum status rates_hear_all_ready(struct scheduler *scheduler, double now, struct error *error);

enum status rates_hear_reading(struct scheduler *scheduler, struct peer *peer,
                               const Gs__Reading *reading, double now, struct error *error);
void rates_hear_pace(struct scheduler *scheduler, struct peer *worker, const Gs__Pace *pace,
                     double now);

enum status rates_tick(struct scheduler *scheduler, double now, struct error *error);
