/* Where a model computes: this process's share of the CPU, or one GPU. One thread uses a back end
 * and the models on it, and closes it after destroying them. */
#pragma once

#include "worker/apps/bert/model/device.h"

/* On a GPU, this also makes it the calling thread's current device. */
enum status bert_backend_open(const struct bert_backend_options *options,
                              struct bert_backend **backend, struct error *error);

/* A stopwatch that starts and stops in turn with the back end's work, so on a GPU it times the
 * stream and not the host. Reading it, in seconds, waits until it has stopped. */
void bert_stopwatch_start(struct bert_backend *backend);
void bert_stopwatch_stop(struct bert_backend *backend);
double bert_stopwatch_read(struct bert_backend *backend);

/* `backend` may be NULL. */
void bert_backend_close(struct bert_backend *backend);
