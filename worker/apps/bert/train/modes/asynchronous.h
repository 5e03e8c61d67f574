/* Asynchronous training. A step's batch has one part for each rank, but any rank may take any part,
 * and makes an optimizer step of its own from it. The job has made a step whenever as many parts
 * have been merged as it has ranks. */
#pragma once

#include "worker/apps/bert/train/trainer.h"

/* Trains until `last_step`, or a little past a signal. The ranks then have equal weights, and the
 * last step is yet to be published. After a failure, the model has the weights of the last round.
 */
enum status asynchronous_run(struct trainer *trainer, int64_t last_step, struct error *error);
