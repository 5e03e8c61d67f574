/* A training step in which the sums are real and the computing is sleep. */
#pragma once

#include "worker/apps/bench/comm.h"
#include "worker/apps/bench/replay/models.h"

/* A backward pass that submits each layer's gradients as it leaves the layer, and then a forward
 * pass that enters each layer once it has the sums. `gradients` holds the model's tensors end to
 * end. A library without named tensors sums them in buckets, in turn. */
enum status replay_step(struct comm *comm, const struct model *model,
                        const struct tensor *gradients, struct error *error);
