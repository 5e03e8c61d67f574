/* The launcher's calls to NCCL, each of which an abort may cut short. */
#pragma once

#include "worker/cuda/stage/gpu_stage.h"
#include "worker/cuda/stage/hop.h"

/* Returns once the hop is on its stream. */
enum status run_hop(struct gpu_stage *gpu, enum span span, struct hop hop, struct error *error);
