/* Counters in pinned memory, through which streams and the host tell each other how far they are.
 * The host's side is a plain load or store, which no lock in the driver can hold up. */
#pragma once

#include <cuda_runtime.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/base/status.h"

/* Zeroed memory for flags, which cudaFreeHost() frees. */
enum status flags_allocate(size_t bytes, void **memory, struct error *error);

/* Counters wrap around. */
static inline bool flag_has_reached(const atomic_uint *flag, uint32_t value)
{
    return (int32_t)(*flag - value) >= 0;
}

/* Once the flag has the value, the host sees all that the stream did before. */
enum status flag_enqueue_write(atomic_uint *flag, uint32_t value, cudaStream_t stream,
                               struct error *error);

/* A *gate*: the stream stops until the flag has reached the value. CUDA does not know what for, so
 * any work that is enqueued later, on any stream, may have to wait too, and any call may block. */
enum status flag_enqueue_wait(atomic_uint *flag, uint32_t value, cudaStream_t stream,
                              struct error *error);
