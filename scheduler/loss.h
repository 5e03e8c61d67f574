/* Decides what follows from a fault or a silence. A connection that breaks is made anew. A server
 * that stays out of reach is dropped, and stands by. A worker that does ends the job, unless that
 * is elastic. Each function returns STATUS_OK if the job goes on, and otherwise its verdict. */
#pragma once

#include "scheduler/life_cycle.h"

/* Frees a server that will not be back. It exits with the status of `cause`. */
enum status loss_dismiss(struct scheduler *scheduler, struct peer *server, struct error cause,
                         struct error *error);

/* A server that could not hear the scheduler has joined it anew. It frees `before`. */
enum status loss_hear_return(struct scheduler *scheduler, struct peer *before, struct peer *server,
                             struct error *error);

enum status loss_hear_fault(struct scheduler *scheduler, struct peer *peer, const Gs__Fault *fault,
                            double now, struct error *error);
enum status loss_hear_link_fault(struct scheduler *scheduler, struct peer *reporter,
                                 const Gs__LinkFault *fault, double now, struct error *error);
enum status loss_hear_ping(struct scheduler *scheduler, struct peer *peer, double now,
                           struct error *error);
enum status loss_hear_trial(struct scheduler *scheduler, const struct peer *reporter,
                            const Gs__Trial *trial, double now, struct error *error);
void loss_hear_ready(struct scheduler *scheduler, struct peer *peer, const Gs__Ready *ready);

enum status loss_tick(struct scheduler *scheduler, double now, struct error *error);
