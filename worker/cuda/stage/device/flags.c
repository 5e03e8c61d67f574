#include "worker/cuda/stage/device/flags.h"

#include <string.h>

#include "worker/cuda/gpu.h"
#include "worker/cuda/stage/device/driver.h"

/* With unified addressing, the GPU uses the host's pointer. */
enum status flags_allocate(size_t bytes, void **memory, struct error *error)
{
    TRY_GPU(cudaHostAlloc(memory, bytes, cudaHostAllocMapped), error);
    memset(*memory, 0, bytes);
    return STATUS_OK;
}

/* The driver's errors have the runtime's numbers. */
enum status flag_enqueue_write(atomic_uint *flag, uint32_t value, cudaStream_t stream,
                               struct error *error)
{
    CUresult result =
        driver.write_value(stream, (uintptr_t)flag, value, CU_STREAM_WRITE_VALUE_DEFAULT);
    return gpu_check((cudaError_t)result, "cuStreamWriteValue32", error);
}

enum status flag_enqueue_wait(atomic_uint *flag, uint32_t value, cudaStream_t stream,
                              struct error *error)
{
    CUresult result = driver.wait_value(stream, (uintptr_t)flag, value, CU_STREAM_WAIT_VALUE_GEQ);
    return gpu_check((cudaError_t)result, "cuStreamWaitValue32", error);
}
