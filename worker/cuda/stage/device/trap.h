/* The only way to call back work that is enqueued behind a result that will never come. */
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Enqueues a kernel that faults unless the flag has reached the value. After a fault the process
 * runs nothing more on the GPU, and its every call to CUDA fails. */
cudaError_t trap_unless_reached(const void *flag, uint32_t value, cudaStream_t stream);

/* As convert_load(). */
cudaError_t trap_load(cudaStream_t stream);

#ifdef __cplusplus
}
#endif
