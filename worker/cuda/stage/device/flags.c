#include "worker/cuda/stage/device/flags.h"

#include <cuda.h>
#include <string.h>

#include "worker/cuda/gpu.h"

typedef CUresult (*memory_operation)(CUstream stream, CUdeviceptr flag, cuuint32_t value,
                                     unsigned options);

/* The runtime has no such calls, and a module must load where there is no driver to link to. */
static _Atomic(memory_operation) write_value, wait_value;

static enum status find(const char *name, _Atomic(memory_operation) *operation, struct error *error)
{
    void *address = NULL;
#if CUDART_VERSION >= 13000
    TRY_GPU(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableLegacyStream, NULL),
            error);
#else
    TRY_GPU(cudaGetDriverEntryPoint(name, &address, cudaEnableLegacyStream, NULL), error);
#endif
    if (!address)
        return FAIL(error, STATUS_DEVICE, "NVIDIA's driver has no %s; update it", name);
    memory_operation found;
    memcpy(&found, &address, sizeof found);
    *operation = found;
    return STATUS_OK;
}

enum status flags_load(struct error *error)
{
    TRY(find("cuStreamWriteValue32", &write_value, error));
    return find("cuStreamWaitValue32", &wait_value, error);
}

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
    CUresult result = write_value(stream, (uintptr_t)flag, value, CU_STREAM_WRITE_VALUE_DEFAULT);
    return gpu_check((cudaError_t)result, "cuStreamWriteValue32", error);
}

enum status flag_enqueue_wait(atomic_uint *flag, uint32_t value, cudaStream_t stream,
                              struct error *error)
{
    CUresult result = wait_value(stream, (uintptr_t)flag, value, CU_STREAM_WAIT_VALUE_GEQ);
    return gpu_check((cudaError_t)result, "cuStreamWaitValue32", error);
}
