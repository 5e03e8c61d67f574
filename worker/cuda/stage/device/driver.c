#include "worker/cuda/stage/device/driver.h"

#include <string.h>

#include "worker/cuda/gpu.h"

struct driver driver;

static enum status find(const char *name, void *call, struct error *error)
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
    memcpy(call, &address, sizeof address);
    return STATUS_OK;
}

static enum status find_all(struct error *error)
{
    TRY(find("cuStreamWriteValue32", &driver.write_value, error));
    TRY(find("cuStreamWaitValue32", &driver.wait_value, error));
    TRY(find("cuCtxGetCurrent", &driver.get_context, error));
    return find("cuCtxSetCurrent", &driver.set_context, error);
}

enum status driver_load(struct error *error)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    enum status status = driver.set_context ? STATUS_OK : find_all(error);
    pthread_mutex_unlock(&mutex);
    return status;
}

/* A thread that has no context reports GPU 0 as its device, and to set that again would make a
 * context there, which takes hundreds of MiB. So it is the context that is put back. */
enum status driver_visit(int device, CUcontext *before, struct error *error)
{
    *before = NULL;
    TRY(gpu_check((cudaError_t)driver.get_context(before), "cuCtxGetCurrent", error));
    return GPU_CHECK(cudaSetDevice(device), error);
}

void driver_return(CUcontext before)
{
    driver.set_context(before);
}
