/* The part of a checkpoint that differs between ranks. Each keeps its own under its --output, so
 * none of it crosses the network. A run can go on without it, though not to the same bits, so a
 * failure to write or to find it is only a warning. */
#pragma once

#include "worker/apps/bert/train/checkpoint/checkpoint.h"

/* It does nothing unless the run has such state. */
void own_state_save(const struct checkpoint_run *run, const struct checkpoint_order *order);

/* Call it once the rank has the rest of the checkpoint that `order` describes. */
enum status own_state_resume(const struct checkpoint_run *run, const struct checkpoint_order *order,
                             struct error *error);
