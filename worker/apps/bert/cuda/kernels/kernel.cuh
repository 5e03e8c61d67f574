/* What all kernels share. A thread moves eight neighbouring values at once, and computes in fp32
 * whatever the type `T` in memory. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "worker/apps/bert/cuda/backend.h"
#include "worker/cuda/launch.cuh"

#define DEVICE static __device__ __forceinline__
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

constexpr int WARP = 32;
constexpr unsigned WHOLE_WARP = ~0U;

/* Stands for minus infinity where a difference of two must not be NaN. */
constexpr float FAR_BELOW = -1e30F;

/* ---- The host's side ---- */

/* Calls `action` with a value of the back end's type. */
template <typename Action> static void with_type(const cuda_backend *cuda, Action action)
{
    if (cuda->base.precision == BERT_PRECISION_FP32)
        action(0.0F);
    else if (cuda->base.precision == BERT_PRECISION_BF16)
        action(__nv_bfloat16());
    else
        action(__half());
}

template <typename Kernel, typename... Arguments>
static void run(bert_backend *backend, const char *name, Kernel kernel, dim3 grid, int threads,
                Arguments... arguments)
{
    cuda_backend *cuda = cuda_of(backend);
    cuda_note(cuda, launch(kernel, grid, threads, 0, cuda->stream, arguments...), name);
}

/* Up to three vectors of gradients, for add_partial_sums(). */
struct Sums {
    float *vectors[3];
    int count;
};

/* Sums over rows take two steps, which fixes their order. Blocks leave `groups` rows in the
 * workspace, each with one partial sum of every vector, and this adds those to the vectors. */
void add_partial_sums(bert_backend *backend, Sums sums, int groups, int width);

static inline int groups_that_fit(const cuda_backend *cuda, uint64_t wanted, uint64_t floats_each)
{
    return int(clamp_u64(wanted, 1, cuda->workspace_bytes / sizeof(float) / floats_each));
}

/* ---- Values ---- */

struct Eight {
    float at[8];
};

/* Two 16-bit values in a word, the first in its low half. */
template <typename T> DEVICE uint32_t pack_pair(float first, float second)
{
    uint32_t word;
    if constexpr (std::is_same_v<T, __half>) {
        __half2 pair = __floats2half2_rn(first, second);
        memcpy(&word, static_cast<void *>(&pair), sizeof word);
    } else {
        __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
        memcpy(&word, static_cast<void *>(&pair), sizeof word);
    }
    return word;
}

template <typename T> DEVICE float2 unpack_pair(uint32_t word)
{
    if constexpr (std::is_same_v<T, __half>) {
        __half2 pair;
        memcpy(static_cast<void *>(&pair), &word, sizeof word);
        return __half22float2(pair);
    } else {
        return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000U)};
    }
}

/* Eight values as they are in memory. */
template <typename T> struct alignas(16) Packed {
    uint32_t words[2 * sizeof(T)];
};

template <typename T> DEVICE Packed<T> fetch(const void *base, size_t index)
{
    Packed<T> packed;
    const auto *from = reinterpret_cast<const uint4 *>(static_cast<const T *>(base) + index);
    EACH (i, int(sizeof(T)) / 2) {
        uint4 part = from[i];
        memcpy(&packed.words[4 * i], &part, sizeof part);
    }
    return packed;
}

template <typename T> DEVICE Eight widen(const Packed<T> &packed)
{
    Eight values;
    if constexpr (std::is_same_v<T, float>) {
        EACH (i, 8)
            values.at[i] = __uint_as_float(packed.words[i]);
    } else {
        EACH (i, 4) {
            float2 pair = unpack_pair<T>(packed.words[i]);
            values.at[2 * i] = pair.x;
            values.at[2 * i + 1] = pair.y;
        }
    }
    return values;
}

template <typename T> DEVICE Eight load(const void *base, size_t index)
{
    return widen(fetch<T>(base, index));
}

/* Returns what it stored. */
template <typename T> DEVICE Packed<T> store(void *base, size_t index, const Eight &values)
{
    Packed<T> packed;
    if constexpr (std::is_same_v<T, float>) {
        EACH (i, 8)
            packed.words[i] = __float_as_uint(values.at[i]);
    } else {
        EACH (i, 4)
            packed.words[i] = pack_pair<T>(values.at[2 * i], values.at[2 * i + 1]);
    }
    auto *to = reinterpret_cast<uint4 *>(static_cast<T *>(base) + index);
    EACH (i, int(sizeof(T)) / 2) {
        const uint32_t *words = &packed.words[4 * i];
        to[i] = make_uint4(words[0], words[1], words[2], words[3]);
    }
    return packed;
}

DEVICE void operator+=(Eight &sums, const Eight &values)
{
    EACH (i, 8)
        sums.at[i] += values.at[i];
}

DEVICE void drop(Eight &values, const struct dropout &dropout, int token, int column)
{
    uint32_t key = dropout_row_key(&dropout, token, 0);
    int first = column & ~8;
    EACH (i, 8) {
        bool kept = dropout_draw_keeps(&dropout, dropout_draw(key, first + i), (column & 8) != 0);
        values.at[i] *= kept ? dropout.scale : 0.0F;
    }
}

/* ---- Reductions, in a fixed order. Every thread calls, and gets the result. ---- */

DEVICE int lane_index()
{
    return int(threadIdx.x % WARP);
}

DEVICE int warp_index()
{
    return int(threadIdx.x / WARP);
}

template <typename V> DEVICE V from_partner(V value, int distance)
{
    return __shfl_xor_sync(WHOLE_WARP, value, distance);
}

DEVICE float2 from_partner(float2 value, int distance)
{
    return {from_partner(value.x, distance), from_partner(value.y, distance)};
}

struct Add {
    template <typename V> __device__ V operator()(V a, V b) const
    {
        return a + b;
    }
    __device__ float2 operator()(float2 a, float2 b) const
    {
        return {a.x + b.x, a.y + b.y};
    }
};

struct Max {
    __device__ float operator()(float a, float b) const
    {
        return fmaxf(a, b);
    }
};

/* Over each run of `LANES` lanes. */
template <int LANES = WARP, typename V, typename Combine>
DEVICE V warp_reduce(V value, Combine combine)
{
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = combine(value, from_partner(value, distance));
    return value;
}

template <typename V, typename Combine> DEVICE V block_reduce(V value, Combine combine)
{
    __shared__ V of_warps[WARP];
    value = warp_reduce(value, combine);
    if (lane_index() == 0)
        of_warps[warp_index()] = value;
    __syncthreads();
    value = of_warps[0];
#pragma unroll 1
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++)
        value = combine(value, of_warps[warp]);
    __syncthreads();
    return value;
}
