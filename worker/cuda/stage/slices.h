/* Enqueues the copies of a rank's slice between the GPU and the host. In host memory a slice is in
 * its wire format, so a lossy format costs the CPU nothing, and shrinks the copies too. */
#pragma once

#include "worker/cuda/stage/gpu_stage.h"

/* Before the GPU can have work that never ends. */
enum status slices_load_kernels(cudaStream_t stream, struct error *error);

/* `slice` is in GPU memory, as it is carried. */
enum status slice_to_host(const struct gpu_stage *gpu, const struct step *step, const void *slice,
                          struct error *error);
enum status slice_from_host(const struct gpu_stage *gpu, const struct step *step, void *slice,
                            struct error *error);
