/* Opens the stage, with all the memory that it will ever need, and ends it. */
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/module.h"
#include "worker/cuda/gpu.h"
#include "worker/cuda/stage/gpu_stage.h"
#include "worker/cuda/stage/hop.h"

/* All at once, since any group's work may be behind another's collective that will never end. */
static void abort_communicators(const struct gpu_streams *shared)
{
    for (struct gpu_stage *gpu = shared->users; gpu; gpu = gpu->next_user) {
        if (gpu->communicator.nccl)
            gpu_stage_board(gpu)->has_aborted = true;
        communicator_begin_leaving(&gpu->communicator, false);
    }
    for (struct gpu_stage *gpu = shared->users; gpu; gpu = gpu->next_user)
        communicator_leave(&gpu->communicator, false);
}

static void abort_stage(struct stage *stage)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    if (gpu->shared->is_aborted)
        return;
    gpu->shared->is_aborted = true;
    cudaSetDevice(gpu->device);
    abort_communicators(gpu->shared);
    double since = clock_now();
    for (int i = 0; i < STREAM_COUNT; i++) {
        while (cudaStreamQuery(gpu->streams[i]) == cudaErrorNotReady &&
               clock_now() < since + GPU_PATIENCE)
            gpu_pause(since);
    }
}

/* Freeing waits for all work on the GPU, the program's own too. */
static void *free_stage(void *argument)
{
    struct gpu_stage *gpu = argument;
    cudaSetDevice(gpu->device);
    cudaFree(gpu->scratch);
    cudaFree(gpu->device_slices);
    cudaFreeHost(gpu->host_slices);
    cudaFreeHost(gpu->host_results);
    tickets_destroy(&gpu->tickets);
    if (gpu->handover)
        cudaEventDestroy(gpu->handover);
    for (int i = 0; gpu->shared && i < STREAM_COUNT && gpu->streams[i]; i++)
        cudaStreamDestroy(gpu->streams[i]);
    free(gpu->shared);
    free(gpu);
    return NULL;
}

/* The last user keeps the streams, to free them. */
static void unshare_streams(struct gpu_stage *gpu)
{
    struct gpu_stage **link = &gpu->shared->users;
    while (*link != gpu)
        link = &(*link)->next_user;
    *link = gpu->next_user;
    if (gpu->shared->users)
        gpu->shared = NULL;
    else
        *gpu->params.device_state = NULL;
}

static void destroy_stage(struct stage *stage)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    communicator_leave(&gpu->communicator, gpu->communicator.joined);
    if (gpu->shared)
        unshare_streams(gpu);
    gpu_await_clean_up(gpu_start_clean_up(free_stage, gpu));
}

static const struct stage_ops ops = {
    .enter = gpu_stage_enter,
    .combine = gpu_stage_combine,
    .leave = gpu_stage_leave,
    .destroy = destroy_stage,
    .test = gpu_stage_test,
    .abort = abort_stage,
    .capture = gpu_stage_capture,
    .test_input = gpu_stage_test_input,
    .seal = gpu_stage_seal,
    .stream_wait = gpu_stage_stream_wait,
    .release = gpu_stage_release,
};

static enum status allocate(char **memory, uint64_t bytes, bool on_host, struct error *error)
{
    enum status status = on_host ? GPU_CHECK(cudaHostAlloc((void **)memory, bytes, 0), error)
                                 : GPU_CHECK(cudaMalloc((void **)memory, bytes), error);
    if (status != STATUS_OK)
        error_prefix(error, "cannot get %.1f MiB of %s memory for staging: ", (double)bytes / MIB,
                     on_host ? "pinned host" : "GPU");
    return status;
}

static enum status share_streams(struct gpu_stage *gpu, struct error *error)
{
    void **state = gpu->params.device_state;
    if (!*state && !(*state = calloc(1, sizeof *gpu->shared)))
        return FAIL_MEMORY(error, "the GPU stage");
    gpu->shared = *state;
    gpu->shared->device = gpu->device;
    gpu->streams = gpu->shared->streams;
    gpu->next_user = gpu->shared->users;
    gpu->shared->users = gpu;
    if (gpu->next_user)
        return STATUS_OK;
    for (int i = 0; i < STREAM_COUNT; i++)
        TRY(gpu_create_urgent_stream(&gpu->streams[i], error));
    return STATUS_OK;
}

static enum status equip(struct gpu_stage *gpu, struct error *error)
{
    const struct stage_params *params = &gpu->params;
    TRY(share_streams(gpu, error));
    TRY(gpu_create_event(&gpu->handover, error));

    uint64_t slice_bytes = params->ring_count * gpu_stage_ring_bytes(params);
    if (params->has_lanes) {
        TRY(allocate(&gpu->host_slices, slice_bytes, true, error));
        gpu->stage.outbound = gpu->host_slices;
        gpu->stage.outbound_bytes = slice_bytes;
    }
    if (params->has_lanes && params->takes_landings) {
        TRY(allocate(&gpu->host_results, slice_bytes, true, error));
        gpu->stage.inbound = gpu->host_results;
        gpu->stage.inbound_bytes = slice_bytes;
    }
    if (params->local_size == 1)
        return STATUS_OK;
    if (params->has_lanes)
        TRY(allocate(&gpu->device_slices, slice_bytes, false, error));
    TRY(allocate(&gpu->scratch, hop_scratch_bytes(params), false, error));
    TRY_GPU(convert_load(gpu->streams[STREAM_HOPS]), error);
    return params->local_rank == 0 ? communicator_make_id(&gpu_stage_board(gpu)->id, error)
                                   : STATUS_OK;
}

static enum status open_stage(const struct stage_params *params, const void *pointer,
                              struct stage **stage, struct error *error)
{
    int count, device, before;
    TRY(gpu_count(&count, error));
    const struct gpu_streams *shared = *params->device_state;
    if (shared)
        device = shared->device;
    else
        TRY(pointer ? gpu_holding(pointer, &device, error)
                    : GPU_CHECK(cudaGetDevice(&device), error));
    TRY(gpu_visit(device, &before, error));
    struct gpu_stage *gpu = malloc(sizeof *gpu);
    if (gpu)
        *gpu = (struct gpu_stage){{.ops = &ops, .leave_is_certain = params->local_size == 1},
                                  *params,
                                  device,
                                  .tickets.mutex = PTHREAD_MUTEX_INITIALIZER};
    enum status status = gpu ? equip(gpu, error) : FAIL_MEMORY(error, "the GPU stage");
    gpu_return(device, before);
    if (status == STATUS_OK)
        *stage = &gpu->stage;
    else if (gpu)
        destroy_stage(&gpu->stage);
    return status;
}

static const struct stage_module table = {open_stage};
MODULE_EXPORT(table);
