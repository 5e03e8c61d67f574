#include "worker/cuda/gpu.h"

#include <math.h>
#include <sched.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/thread.h"

/* A sleep takes at least 50 microseconds, in which PCIe carries megabytes. */
#define YIELD_SECONDS 300e-6
#define LONGEST_SLEEP 1e-3

enum status gpu_check(cudaError_t result, const char *call, struct error *error)
{
    if (result == cudaSuccess)
        return STATUS_OK;
    if (result == cudaErrorNotReady)
        return STATUS_PENDING;
    cudaGetLastError(); /* or the next launch would report it again */
    enum status status = result == cudaErrorMemoryAllocation ? STATUS_MEMORY : STATUS_DEVICE;
    return FAIL(error, status, "%.*s failed: %s", (int)strcspn(call, "("), call,
                cudaGetErrorString(result));
}

enum status gpu_count(int *count, struct error *error)
{
    cudaError_t result = cudaGetDeviceCount(count);
    if (result == cudaErrorInsufficientDriver)
        return FAIL(error, STATUS_DEVICE,
                    "there is no usable GPU: NVIDIA's driver is missing, or too old for CUDA %d",
                    CUDART_VERSION / 1000);
    if (result != cudaSuccess)
        return FAIL(error, STATUS_DEVICE,
                    "there is no usable GPU: %s; check nvidia-smi and CUDA_VISIBLE_DEVICES",
                    cudaGetErrorString(result));
    return STATUS_OK;
}

enum status gpu_create_urgent_stream(cudaStream_t *stream, struct error *error)
{
    int least, greatest;
    TRY_GPU(cudaDeviceGetStreamPriorityRange(&least, &greatest), error);
    return GPU_CHECK(cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, greatest), error);
}

enum status gpu_create_event(cudaEvent_t *event, struct error *error)
{
    return GPU_CHECK(cudaEventCreateWithFlags(event, cudaEventDisableTiming), error);
}

void gpu_pause(double since)
{
    double waited = clock_now() - since;
    if (waited < YIELD_SECONDS) {
        sched_yield();
        return;
    }
    /* In proportion, so that oversleeping adds a few percent to any wait. */
    struct timespec nap = clock_timespec(fmin(waited / 64, LONGEST_SLEEP));
    nanosleep(&nap, NULL);
}

struct clean_up gpu_start_clean_up(void *(*run)(void *), void *argument)
{
    struct clean_up clean_up = {.deadline = clock_now() + GPU_PATIENCE};
    struct error error;
    clean_up.has_started =
        thread_start(&clean_up.thread, "gradsum-gpu", run, argument, &error) == STATUS_OK;
    return clean_up;
}

bool gpu_await_clean_up(struct clean_up clean_up)
{
    if (!clean_up.has_started)
        return false;
    for (double since = clock_now(); pthread_tryjoin_np(clean_up.thread, NULL); gpu_pause(since))
        if (clock_now() > clean_up.deadline) {
            pthread_detach(clean_up.thread);
            return false;
        }
    return true;
}
