/* The two things in a kernel's source that only nvcc can parse. Kernels that go through this header
 * also compile as plain C++, where the tests' shim supplies both and runs them on the CPU. */
#pragma once

#include <cuda_runtime.h>

#ifdef __CUDACC__

/* Enqueues `kernel`, and says whether the launch was accepted. */
template <typename... Parameters, typename... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream, Arguments... arguments)
{
    kernel<<<grid, block, shared_bytes, stream>>>(arguments...);
    return cudaGetLastError();
}

/* The block's `shared_bytes`, aligned to 16. */
template <typename T> __device__ T *dynamic_shared()
{
    extern __shared__ uint4 dynamic_shared_memory[];
    return reinterpret_cast<T *>(dynamic_shared_memory);
}

#endif
