/* What nvcc gives a .cu file, for a plain C++ compiler. It is included before the file itself. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <tuple>
#include <type_traits>

#include "tests/gpu/shim/block.h"
#include "tests/gpu/shim/intrinsics.h"

/* One block runs at a time, so a static variable is the block's own. */
#undef __shared__
#define __shared__ static
#define __launch_bounds__(...)

constexpr int warpSize = shim::WARP_SIZE;

namespace shim
{

template <typename T> void note_pointer(std::vector<const void *> &pointers, const T &argument)
{
    if constexpr (std::is_pointer_v<T>)
        pointers.push_back(argument);
}

/* Shows `value` to the lanes in `mask`; brought<T>() reads theirs. Warp-wide instructions such as
 * mma can be written with these two. */
template <typename T> const Meeting &meet_with(unsigned mask, const T &value)
{
    static_assert(sizeof(T) <= sizeof(Meeting::Value));
    Meeting::Value bytes;
    memcpy(&bytes, static_cast<const void *>(&value), sizeof value);
    return meet_warp(mask, bytes);
}

template <typename T> T brought(const Meeting &meeting, unsigned lane)
{
    T value;
    memcpy(static_cast<void *>(&value), &meeting.values[lane], sizeof value);
    return value;
}

/* `source` counts from the start of this lane's group of `width`; outside it, a lane reads itself.
 */
template <typename T> T shuffle(unsigned mask, T value, int source, int width)
{
    unsigned from = source >= 0 && source < width ? lane() / width * width + source : lane();
    return brought<T>(meet_with(mask, value), from);
}

} // namespace shim

template <typename... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute name, int value)
{
    return cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel), name, value);
}

/* ---- worker/cuda/launch.cuh ---- */

template <typename... Parameters, typename... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream, Arguments... arguments)
{
    std::tuple<std::decay_t<Parameters>...> copies(arguments...);
    shim::Launch work{reinterpret_cast<const void *>(kernel), grid, block, shared_bytes, {}, {}};
    std::apply([&](const auto &...copy) { (shim::note_pointer(work.pointers, copy), ...); },
               copies);
    work.thread = [kernel, copies] { std::apply(kernel, copies); };
    return shim::enqueue_kernel(std::move(work), stream);
}

template <typename T> T *dynamic_shared()
{
    return static_cast<T *>(shim::dynamic_shared_memory());
}

inline void __trap()
{
    shim::trap();
}

/* ---- Barriers and warps ---- */

inline void __syncthreads()
{
    shim::meet_block(true);
}

inline int __syncthreads_count(int predicate)
{
    return shim::meet_block(predicate).yes;
}

inline int __syncthreads_or(int predicate)
{
    return shim::meet_block(predicate).yes > 0;
}

inline int __syncthreads_and(int predicate)
{
    return shim::meet_block(predicate).no == 0;
}

inline void __syncwarp(unsigned mask = ~0U)
{
    shim::meet_with(mask, 0);
}

template <typename T> T __shfl_sync(unsigned mask, T value, int source, int width = warpSize)
{
    return shim::shuffle(mask, value, source & (width - 1), width);
}

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize)
{
    return shim::shuffle(mask, value, int(shim::lane() % width) ^ bits, width);
}

template <typename T> T __shfl_down_sync(unsigned mask, T value, int delta, int width = warpSize)
{
    return shim::shuffle(mask, value, int(shim::lane() % width) + delta, width);
}

template <typename T> T __shfl_up_sync(unsigned mask, T value, int delta, int width = warpSize)
{
    return shim::shuffle(mask, value, int(shim::lane() % width) - delta, width);
}

inline unsigned __ballot_sync(unsigned mask, int predicate)
{
    const shim::Meeting &meeting = shim::meet_with(mask, predicate);
    unsigned ballot = 0;
    for (unsigned lane = 0; lane < shim::WARP_SIZE; lane++)
        ballot |= unsigned(shim::brought<int>(meeting, lane) != 0) << lane;
    return ballot & meeting.present;
}

inline int __any_sync(unsigned mask, int predicate)
{
    return __ballot_sync(mask, predicate) != 0;
}

inline int __all_sync(unsigned mask, int predicate)
{
    return __ballot_sync(mask, !predicate) == 0;
}
