/* A thread that takes buffers through a library's allreduce, one after another, while its owner
 * computes. The libraries make progress only inside their calls. One other thread uses a queue. */
#pragma once

#include "common/base/thread.h"
#include "worker/apps/baselines/library.h"
#include "worker/apps/bert/model/model.h"

struct queue;

/* It has a buffer for each of the model's buckets. If it has set `queue`, that must be closed even
 * after a failure. */
enum status queue_open(const struct ring_library *library, const struct bert_model *model,
                       size_t element_size, struct queue **queue, struct error *error);

/* The owner's, except from its push to its pop. */
void *queue_buffer(struct queue *queue, int index);

/* Every rank pushes the same buffers in the same order. */
void queue_push(struct queue *queue, int index);

/* Waits for the oldest push to be summed. */
enum status queue_pop(struct queue *queue, struct interrupt interrupt, int *index,
                      struct error *error);

/* A thread that is stuck in the library is left behind, with its buffers. `queue` may be NULL. */
void queue_close(struct queue *queue);
