/* Converts elements on the GPU, to and from the types in which NCCL's arithmetic is ours.
 *
 * Between floats, or between integers, values are divided once and rounded once, as by
 * common/sum. A float becomes an integer as a key with the same order, in which -0 is before +0 and
 * NaN is at one end; and an integer becomes a float as the inverse of that.
 * DTYPE_SPLIT_I64 converts only to and from DTYPE_I64, and is divided only on the way back. */
#pragma once

#include <cuda_runtime.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct conversion {
    void *output; /* may be `input`, if the types have one size */
    const void *input;
    uint8_t output_type, input_type; /* enum dtype */
    bool nan_is_least;
    uint8_t fold;     /* a bitwise enum reduction that joins each element to the output's, or 0 */
    uint32_t divisor; /* 0 for none */
    uint64_t count;
    uint64_t padding; /* zeros to write after them */
};

/* Does nothing if there is nothing to write. */
cudaError_t convert(const struct conversion *conversion, cudaStream_t stream);

/* A kernel is loaded at its first launch, which can wait for all other work on the GPU. This gets
 * that over with, before NCCL can have work there that never ends. */
cudaError_t convert_load(cudaStream_t stream);

#ifdef __cplusplus
}
#endif
