#include "worker/cuda/int8.h"

#include "common/sum/blocks.h"
#include "worker/cuda/launch.cuh"

namespace
{

constexpr unsigned THREADS = 256;
constexpr unsigned WHOLE_WARP = ~0U;

/* A thread has one column of a block, so half a warp has the block. */
struct Column {
    uint64_t block;
    unsigned index;

    __device__ uint64_t element(unsigned row) const
    {
        return block * BLOCK_COUNT + row * BLOCK_COLUMNS + index;
    }
};

__device__ Column own_column()
{
    uint64_t thread = uint64_t(blockIdx.x) * THREADS + threadIdx.x;
    return {thread / BLOCK_COLUMNS, unsigned(thread % BLOCK_COLUMNS)};
}

__global__ void encode_kernel(coding task)
{
    Column column = own_column();
    float values[BLOCK_ROWS], largest = 0;
    int has_specials = 0;
    for (unsigned row = 0; row < BLOCK_ROWS; row++) {
        uint64_t i = column.element(row);
        values[row] = i < task.count ? static_cast<const float *>(task.input)[i] : 0;
        has_specials |= !isfinite(values[row]);
        largest = isfinite(values[row]) ? fmaxf(largest, fabsf(values[row])) : largest;
    }
    for (int distance = 1; distance < BLOCK_COLUMNS; distance *= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
        has_specials |= __shfl_xor_sync(WHOLE_WARP, has_specials, distance);
    }
    if (column.block * BLOCK_COUNT >= task.count)
        return;

    int8_block &block = static_cast<int8_block *>(task.output)[column.block];
    uint16_t scale = block_scale_for(largest);
    uint32_t draw = block_draw(task.seed, task.offset + column.block * BLOCK_COUNT);
    if (column.index == 0)
        block.scale = scale | (has_specials ? SCALE_HAS_SPECIALS : 0);
    for (unsigned row = 0; row < BLOCK_ROWS; row++)
        block.levels[column.index][row] =
            block_level(values[row], scale, draw + row * BLOCK_COLUMNS + column.index);
}

__global__ void decode_kernel(coding task)
{
    Column column = own_column();
    for (unsigned row = 0; row < BLOCK_ROWS && column.element(row) < task.count; row++) {
        const int8_block &block = static_cast<const int8_block *>(task.input)[column.block];
        static_cast<float *>(task.output)[column.element(row)] =
            block_value(block.levels[column.index][row], block.scale);
    }
}

unsigned grid_for(uint64_t count)
{
    return unsigned((count - 1) / (THREADS * BLOCK_ROWS) + 1);
}

} // namespace

cudaError_t int8_encode(const coding *coding, cudaStream_t stream)
{
    return launch(encode_kernel, grid_for(coding->count), THREADS, 0, stream, *coding);
}

cudaError_t int8_decode(const coding *coding, cudaStream_t stream)
{
    return launch(decode_kernel, grid_for(coding->count), THREADS, 0, stream, *coding);
}

cudaError_t int8_load(cudaStream_t stream)
{
    cudaError_t result = launch(encode_kernel, 1, THREADS, 0, stream, coding{});
    return result ? result : launch(decode_kernel, 1, THREADS, 0, stream, coding{});
}
