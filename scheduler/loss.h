/* Decides which node a fault or a silence is laid to, and whether the job outlives it: it outlives
 * any server once it has assembled, and nothing else. Each function returns STATUS_OK if the job
 * goes on, and otherwise its verdict. */
#pragma once

#include "scheduler/life_cycle.h"

/* `error` comes in as the cause. A server that is let go is freed. */
enum status loss_settle(struct scheduler *scheduler, struct peer *peer, struct error *error);

/* Only reads it, and judges nothing. */
enum status loss_read_fault(const Gs__Fault *fault, struct error *error);

enum status loss_hear_fault(struct scheduler *scheduler, struct peer *peer, const Gs__Fault *fault,
                            double now, struct error *error);
enum status loss_hear_ping(struct scheduler *scheduler, struct peer *peer, struct error *error);
enum status loss_check_liveness(struct scheduler *scheduler, double now, struct error *error);
