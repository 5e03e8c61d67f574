#include "worker/cuda/convert.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "worker/cuda/launch.cuh"

extern "C" {
#include "proto/types.h"
}

namespace
{

constexpr unsigned THREADS = 256;
constexpr unsigned ELEMENTS_PER_THREAD = 4;

/* An element's bits, with the sign extended in all types but u8. */
__device__ int64_t load(const void *array, int type, uint64_t index)
{
    switch (type) {
    case DTYPE_U8:
        return static_cast<const uint8_t *>(array)[index];
    case DTYPE_F16:
    case DTYPE_BF16:
        return static_cast<const int16_t *>(array)[index];
    case DTYPE_F32:
    case DTYPE_I32:
        return static_cast<const int32_t *>(array)[index];
    default:
        return static_cast<const int64_t *>(array)[index];
    }
}

__device__ void store(void *array, int type, uint64_t index, int64_t bits)
{
    switch (type) {
    case DTYPE_U8:
        static_cast<uint8_t *>(array)[index] = uint8_t(bits);
        break;
    case DTYPE_F16:
    case DTYPE_BF16:
        static_cast<uint16_t *>(array)[index] = uint16_t(bits);
        break;
    case DTYPE_F32:
    case DTYPE_I32:
        static_cast<uint32_t *>(array)[index] = uint32_t(bits);
        break;
    default:
        static_cast<int64_t *>(array)[index] = bits;
    }
}

__device__ bool is_float(int type)
{
    return type == DTYPE_F16 || type == DTYPE_BF16 || type == DTYPE_F32 || type == DTYPE_F64;
}

struct Format {
    int64_t magnitude_mask, infinity, canonical_nan;
};

__device__ Format format_of(int type)
{
    switch (type) {
    case DTYPE_F16:
        return {INT16_MAX, 0x7c00, 0x7e00};
    case DTYPE_BF16:
        return {INT16_MAX, 0x7f80, 0x7fc0};
    case DTYPE_F32:
        return {INT32_MAX, 0x7f800000, 0x7fc00000};
    default:
        return {INT64_MAX, 0x7ff0000000000000, 0x7ff8000000000000};
    }
}

__device__ int64_t to_key(int64_t bits, Format format, bool nan_is_least)
{
    int64_t magnitude = bits & format.magnitude_mask;
    bool negative = magnitude > format.infinity ? nan_is_least : bits < 0;
    return negative ? ~magnitude : magnitude;
}

__device__ int64_t from_key(int64_t key, Format format)
{
    return key < 0 ? ~key | ~format.magnitude_mask : key;
}

__device__ float to_single(int64_t bits, int type)
{
    if (type == DTYPE_F16)
        return __half2float(__ushort_as_half(uint16_t(bits)));
    return __uint_as_float(type == DTYPE_BF16 ? uint32_t(bits) << 16 : uint32_t(bits));
}

__device__ int64_t from_single(float value, int type)
{
    if (type == DTYPE_F16)
        return __half_as_ushort(__float2half_rn(value));
    if (type == DTYPE_BF16)
        return __bfloat16_as_ushort(__float2bfloat16_rn(value));
    return __float_as_uint(value);
}

__device__ int64_t to_float(int64_t bits, const conversion &task)
{
    if (!is_float(task.input_type))
        return from_key(bits, format_of(task.output_type));
    if (task.input_type == DTYPE_F64)
        return __double_as_longlong(__longlong_as_double(bits) / max(task.divisor, 1U));
    float value = to_single(bits, task.input_type);
    return from_single(task.divisor ? value / float(task.divisor) : value, task.output_type);
}

__device__ int64_t floor_quotient(int64_t value, uint32_t divisor)
{
    return value / divisor - (value % divisor < 0);
}

__device__ int64_t converted(int64_t bits, const conversion &task)
{
    if (task.input_type == task.output_type && !task.divisor)
        return bits;
    if (is_float(task.output_type)) {
        Format format = format_of(task.output_type);
        bits = to_float(bits, task);
        return (bits & format.magnitude_mask) > format.infinity ? format.canonical_nan : bits;
    }
    if (is_float(task.input_type))
        return to_key(bits, format_of(task.input_type), task.nan_is_least);
    return task.divisor ? floor_quotient(bits, task.divisor) : bits;
}

__device__ int64_t folded(int64_t bits, const conversion &task, uint64_t index)
{
    int64_t other = load(task.output, task.output_type, index);
    if (task.fold == REDUCE_AND)
        return bits & other;
    return task.fold == REDUCE_OR ? bits | other : bits ^ other;
}

/* All loads come first, so that each thread has several in flight. */
__global__ void convert_kernel(conversion task)
{
    uint64_t first = uint64_t(blockIdx.x) * THREADS * ELEMENTS_PER_THREAD + threadIdx.x;
    int64_t bits[ELEMENTS_PER_THREAD];
#pragma unroll
    for (unsigned k = 0; k < ELEMENTS_PER_THREAD; k++) {
        uint64_t i = first + k * THREADS;
        bits[k] = i < task.count ? load(task.input, task.input_type, i) : 0;
    }
#pragma unroll
    for (unsigned k = 0; k < ELEMENTS_PER_THREAD; k++) {
        uint64_t i = first + k * THREADS;
        if (i < task.count + task.padding)
            store(task.output, task.output_type, i,
                  task.fold ? folded(bits[k], task, i) : converted(bits[k], task));
    }
}

/* Long division in base 2^32, so that no step needs more than 64 bits. */
__device__ int64_t joined(int64_t low, int64_t high, uint32_t divisor)
{
    int64_t upper = floor_quotient(high, divisor);
    uint64_t rest = (uint64_t(high - upper * divisor) << 32) + uint64_t(low);
    return int64_t((uint64_t(upper) << 32) + rest / divisor);
}

/* Between DTYPE_I64 and DTYPE_SPLIT_I64, in either direction. */
__global__ void split_kernel(conversion task)
{
    uint64_t i = uint64_t(blockIdx.x) * THREADS + threadIdx.x;
    const auto *input = static_cast<const int64_t *>(task.input);
    auto *output = static_cast<int64_t *>(task.output);
    if (i >= task.count + task.padding)
        return;
    if (task.input_type == DTYPE_SPLIT_I64) {
        output[i] =
            i < task.count ? joined(input[2 * i], input[2 * i + 1], max(task.divisor, 1U)) : 0;
        return;
    }
    int64_t value = i < task.count ? input[i] : 0;
    output[2 * i] = uint32_t(value);
    output[2 * i + 1] = value >> 32;
}

} // namespace

cudaError_t convert(const conversion *conversion, cudaStream_t stream)
{
    uint64_t count = conversion->count + conversion->padding;
    if (count == 0)
        return cudaSuccess;
    if (conversion->input_type == DTYPE_SPLIT_I64 || conversion->output_type == DTYPE_SPLIT_I64)
        return launch(split_kernel, unsigned((count - 1) / THREADS + 1), THREADS, 0, stream,
                      *conversion);
    auto blocks = unsigned((count - 1) / (THREADS * ELEMENTS_PER_THREAD) + 1);
    return launch(convert_kernel, blocks, THREADS, 0, stream, *conversion);
}

cudaError_t convert_load(cudaStream_t stream)
{
    cudaError_t result = launch(convert_kernel, 1, THREADS, 0, stream, conversion{});
    return result ? result : launch(split_kernel, 1, THREADS, 0, stream, conversion{});
}
