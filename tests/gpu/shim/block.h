/* Runs a kernel's threads on the CPU, one block at a time and one fiber a thread. Only the
 * simulated device's thread calls these, apart from enqueue_kernel(). */
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <vector>

#pragma GCC visibility push(default)

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace shim
{

constexpr unsigned WARP_SIZE = 32;
constexpr size_t MAX_DYNAMIC_SHARED = 227 << 10;

struct Launch {
    const void *kernel;
    dim3 grid, block;
    size_t shared_bytes;
    std::vector<const void *> pointers; /* among the arguments */
    std::function<void()> thread;       /* calls the kernel with its arguments */
};

cudaError_t enqueue_kernel(Launch launch, cudaStream_t stream);
void run_grid(const Launch &launch);

/* Waits for the block's other threads, and counts the votes that were true and false. */
struct Votes {
    int yes, no;
};
Votes meet_block(bool vote);

/* What the lanes of a warp brought to their meeting. Absent lanes' values are all ones. */
struct Meeting {
    struct alignas(16) Value {
        unsigned char bytes[64];
    } values[WARP_SIZE];
    unsigned present;
};

/* Waits for the lanes in `mask`. The result is valid until this thread waits again. */
const Meeting &meet_warp(unsigned mask, const Meeting::Value &value);

unsigned lane();
void *dynamic_shared_memory();

/* Later work has no effect. Unlike on a GPU, the present kernel goes on. */
void trap();

} // namespace shim

#pragma GCC visibility pop
