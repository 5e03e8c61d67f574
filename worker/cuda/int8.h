/* The wire format int8 on the GPU, with the bits that common/sum gives. */
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* `count` elements of f32, into a wire format or out of one. It is more than 0. */
struct coding {
    void *output;
    const void *input;
    uint64_t count;
    uint64_t seed, offset; /* as in a struct sum_task */
};

cudaError_t int8_encode(const struct coding *coding, cudaStream_t stream);
cudaError_t int8_decode(const struct coding *coding, cudaStream_t stream);

/* As convert_load(). */
cudaError_t int8_load(cudaStream_t stream);

#ifdef __cplusplus
}
#endif
