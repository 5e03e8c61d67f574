/* A thread that takes tensors of f32 through a library's allreduce of host memory, one after
 * another, while its owner computes. The libraries make progress only inside their calls.
 *
 * The library gets a copy, in the wire's type: a call to it cannot be interrupted, and a tensor's
 * memory may go with the job. One other thread uses a queue. */
#pragma once

#include "proto/wire.h"
#include "worker/apps/baselines/module.h"

struct queue;

/* It holds up to `capacity` tensors. If it has set `queue`, that must be closed even after a
 * failure. */
enum status queue_open(const struct baseline_module *module, enum wire_format wire, int capacity,
                       struct queue **queue, struct error *error);

enum status queue_push(struct queue *queue, float *tensor, uint64_t count, struct error *error);
bool queue_is_empty(const struct queue *queue);

/* Waits for the oldest tensor's sum, and writes it into that tensor. */
enum status queue_pop(struct queue *queue, struct interrupt interrupt, struct error *error);

/* A thread that is stuck in the library is left behind, with its copies. `queue` may be NULL. */
void queue_close(struct queue *queue);
