#include "worker/cuda/stage/device/trap.h"

#include "worker/cuda/launch.cuh"

namespace
{

__global__ void gradsum_stop_if_the_job_failed(const void *flag, uint32_t value)
{
    if (flag && int32_t(*static_cast<const volatile uint32_t *>(flag) - value) < 0)
        __trap();
}

} // namespace

cudaError_t trap_unless_reached(const void *flag, uint32_t value, cudaStream_t stream)
{
    return launch(gradsum_stop_if_the_job_failed, 1, 1, 0, stream, flag, value);
}

cudaError_t trap_load(cudaStream_t stream)
{
    return trap_unless_reached(nullptr, 0, stream);
}
