/* Joins the processes of one machine: a socket from each to local rank 0, which passes messages on,
 * and one piece of memory that all of them can map. Neither has a name in the file system, so a
 * killed job leaves nothing behind. All groups share it. Once it is attached, it runs on the loop.
 */
#pragma once

#include "common/base/thread.h"
#include "common/net/conn.h"
#include "worker/lib/order/local_message.h"

struct local;

struct local_params {
    struct loop *loop;
    struct fault_sink faults;
    double timeout;
    struct interrupt interrupt;
    struct local_sink arrivals; /* gets only messages whose fields are within their ranges */
};

/* `roster` is the job's. On failure too, the caller closes `*created`. */
enum status local_create(const struct local_params *params, const struct roster *roster,
                         struct local **created, struct error *error);

/* Waits for all local ranks. */
enum status local_meet(struct local *local, struct error *error);
enum status local_attach(struct local *local, struct error *error);
void local_close(struct local *local);

/* For when the machine has new ranks. */
void local_relabel(struct local *local, const struct roster *roster);

/* Maps a part of the memory, which is zeroed at first. `offset` is a multiple of the page size. */
enum status local_map(const struct local *local, uint64_t offset, size_t bytes, char **memory,
                      struct error *error);

/* `is_spent` if no process needs that part any more. `memory` may be NULL. */
void local_unmap(char *memory, size_t bytes, bool is_spent);

/* To the processes in `message->to`, which may include this one. All messages pass through local
 * rank 0, so those that two processes both get reach them in the same order. */
void local_send(struct local *local, const struct local_message *message);
