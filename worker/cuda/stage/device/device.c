#include "worker/cuda/stage/device/device.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "worker/cuda/stage/device/trap.h"

/* Freeing waits for all work on the GPU, the program's own too. */
static void free_device(struct launcher *launcher)
{
    struct gpu_device *device = CONTAINER_OF(launcher, struct gpu_device, launcher);
    for (double since = clock_now(); device->freeing > 0 || device->tickets.taken_count > 0;)
        gpu_pause(since);
    tickets_destroy(&device->tickets);
    mirrors_destroy(&device->mirrors);
    if (device->handover)
        cudaEventDestroy(device->handover);
    for (int i = 0; i < STREAM_COUNT && device->streams[i]; i++)
        cudaStreamDestroy(device->streams[i]);
    free(device);
}

void gpu_device_release(struct gpu_device *device)
{
    if (--device->holders == 0)
        launcher_stop(&device->launcher, free_device);
}

static void close_state(struct device_state *state)
{
    gpu_device_release(CONTAINER_OF(state, struct gpu_device, state));
}

static enum status equip(struct gpu_device *device, struct error *error)
{
    for (int i = 0; i < STREAM_COUNT; i++)
        TRY(gpu_create_urgent_stream(&device->streams[i], error));
    TRY(gpu_create_event(&device->handover, error));
    TRY_GPU(trap_load(device->streams[STREAM_HOPS]), error);
    return launcher_start(&device->launcher, device->number, error);
}

enum status gpu_device_open(int number, struct gpu_device **opened, struct error *error)
{
    struct gpu_device *device = malloc(sizeof *device);
    if (!device)
        return FAIL_MEMORY(error, "the GPU stage");
    *device = (struct gpu_device){
        .state.close = close_state,
        .number = number,
        .tickets.mutex = PTHREAD_MUTEX_INITIALIZER,
        .mirrors.mutex = PTHREAD_MUTEX_INITIALIZER,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .holders = 1,
        .nccl_use = PTHREAD_MUTEX_INITIALIZER,
    };
    enum status status = equip(device, error);
    if (status == STATUS_OK)
        *opened = device;
    else
        free_device(&device->launcher);
    return status;
}
