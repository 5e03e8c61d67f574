/* Opens the stage, with all the memory that its steps will ever need, and ends it. */
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/module.h"
#include "worker/cuda/stage/device/driver.h"
#include "worker/cuda/stage/gpu_stage.h"
#include "worker/cuda/stage/hop.h"
#include "worker/cuda/stage/slices.h"

/* To the value of the last gate that can be enqueued. */
static void force_gates(struct gpu_stage *gpu)
{
    for (uint32_t i = 0; i < gpu->params.ring_count; i++)
        gpu->rings[i].flags->combined = gpu->rings[i].combined;
}

/* All at once, since any group's work may be behind another's collective that will never end. The
 * launcher's call may be too, so it is not waited for long. */
static void abort_communicators(struct gpu_device *device)
{
    bool is_locked;
    for (double since = clock_now();
         !(is_locked = pthread_mutex_trylock(&device->nccl_use) == 0) && clock_now() < since + 1;)
        gpu_pause(since);
    for (int pass = 0; pass < 2; pass++) {
        for (struct gpu_stage *gpu = device->stages; gpu; gpu = gpu->next) {
            for (int span = 0; span < SPAN_COUNT; span++)
                (pass ? communicator_leave : communicator_begin_leaving)(&gpu->communicators[span],
                                                                         false);
        }
    }
    if (is_locked)
        pthread_mutex_unlock(&device->nccl_use);
}

static enum status drain(const struct launch *launch, struct error *error)
{
    (void)error;
    struct gpu_device *device = launch->gpu->device;
    double since = clock_now();
    for (int i = 0; i < STREAM_COUNT; i++) {
        while (cudaStreamQuery(device->streams[i]) == cudaErrorNotReady &&
               clock_now() < since + GPU_PATIENCE)
            gpu_pause(since);
    }
    device->is_drained = true;
    return STATUS_OK;
}

/* The gates open first, since any call to CUDA may wait for them. */
static void abort_stage(struct stage *stage, const char *cause)
{
    struct gpu_device *device = gpu_stage_of(stage)->device;
    if (atomic_exchange(&device->is_aborted, true))
        return;
    device->launcher.is_cancelled = true;
    pthread_mutex_lock(&device->mutex);
    for (struct gpu_stage *gpu = device->stages; gpu; gpu = gpu->next)
        gpu->params.board->has_aborted = true;
    tickets_fail(&device->tickets, cause);
    for (struct gpu_stage *gpu = device->stages; gpu; gpu = gpu->next)
        force_gates(gpu);
    abort_communicators(device);
    pthread_mutex_unlock(&device->mutex);

    struct error ignored;
    launcher_add(&device->launcher, (struct launch){drain, gpu_stage_of(stage), .cleans_up = true},
                 &ignored);
    for (double since = clock_now(); !device->is_drained && clock_now() < since + GPU_PATIENCE;)
        gpu_pause(since);
}

static void destroy_event(cudaEvent_t event)
{
    if (event)
        cudaEventDestroy(event);
}

static void *free_stage(void *argument)
{
    struct gpu_stage *gpu = argument;
    struct gpu_device *device = gpu->device;
    for (int span = 0; span < SPAN_COUNT; span++)
        communicator_leave(&gpu->communicators[span], gpu->communicators[span].joined);
    cudaSetDevice(device->number);
    cudaFree(gpu->scratch);
    cudaFree(gpu->device_slices);
    cudaFree(gpu->coded_out);
    cudaFreeHost(gpu->host_slices);
    cudaFreeHost(gpu->host_results);
    cudaFreeHost(gpu->flags);
    for (struct ring *ring = gpu->rings; ring < gpu->rings + gpu->params.ring_count; ring++) {
        for (int i = 0; i < ENTRY_EVENTS; i++)
            destroy_event(ring->entries[i]);
        destroy_event(ring->early_leave);
    }
    free(gpu);
    device->freeing--;
    return NULL;
}

/* On a thread of its own, since it waits for the siblings and for all work on the GPU. */
static enum status start_freeing(const struct launch *launch, struct error *error)
{
    (void)error;
    struct gpu_device *device = launch->gpu->device;
    device->freeing++;
    struct clean_up clean_up = gpu_start_clean_up(free_stage, launch->gpu);
    if (clean_up.has_started)
        pthread_detach(clean_up.thread);
    else
        device->freeing--;
    return STATUS_OK;
}

static void destroy_stage(struct stage *stage)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    struct gpu_device *device = gpu->device;
    pthread_mutex_lock(&device->mutex);
    struct gpu_stage **link = &device->stages;
    while (*link && *link != gpu)
        link = &(*link)->next;
    if (*link)
        *link = gpu->next;
    pthread_mutex_unlock(&device->mutex);
    struct error ignored;
    launcher_add(&device->launcher, (struct launch){start_freeing, gpu, .cleans_up = true},
                 &ignored);
    gpu_device_release(device);
}

static const struct stage_ops ops = {
    .enter = gpu_stage_enter,
    .combine = gpu_stage_combine,
    .leave = gpu_stage_leave,
    .destroy = destroy_stage,
    .test_enter = gpu_stage_test_enter,
    .test_leave = gpu_stage_test_leave,
    .note_combined = gpu_stage_note_combined,
    .abort = abort_stage,
    .capture = gpu_stage_capture,
    .test_input = gpu_stage_test_input,
    .may_run_ahead = gpu_stage_may_run_ahead,
    .run_ahead = gpu_stage_run_ahead,
    .seal = gpu_stage_seal,
    .deliver = gpu_stage_deliver,
    .hold = gpu_stage_hold,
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

static enum status make_id(struct nccl_id *id, struct error *error)
{
    _Static_assert(sizeof *id == sizeof(ncclUniqueId), "the board has room for an id");
    return communicator_make_id((ncclUniqueId *)id, error);
}

static enum status equip(struct gpu_stage *gpu, struct error *error)
{
    const struct stage_params *params = &gpu->params;
    TRY(flags_allocate(params->ring_count * sizeof *gpu->flags, (void **)&gpu->flags, error));
    for (uint32_t i = 0; i < params->ring_count; i++)
        gpu->rings[i].flags = &gpu->flags[i];

    uint64_t slice_bytes = params->ring_count * gpu_stage_ring_bytes(params);
    if (params->has_lanes) {
        TRY(allocate(&gpu->host_slices, slice_bytes, true, error));
        gpu->stage.outbound = gpu->host_slices;
        gpu->stage.outbound_bytes = slice_bytes;

        /* No lossy format takes more than half of f32's bytes. */
        uint64_t half = round_up(params->max_step_bytes / params->local_size / 2, 4 * KIB);
        TRY(allocate(&gpu->coded_out, 2 * half, false, error));
        gpu->coded_in = gpu->coded_out + half;
    }
    if (params->has_lanes && params->takes_landings) {
        TRY(allocate(&gpu->host_results, slice_bytes, true, error));
        gpu->stage.inbound = gpu->host_results;
        gpu->stage.inbound_bytes = slice_bytes;
    }
    TRY(slices_load_kernels(gpu->device->streams[STREAM_HOPS], error));
    if (params->local_size > 1 && params->has_lanes)
        TRY(allocate(&gpu->device_slices, slice_bytes, false, error));
    if (params->local_size > 1 || params->job_size > 0)
        TRY(allocate(&gpu->scratch, hop_scratch_bytes(params), false, error));
    if (params->local_size > 1 && params->local_rank == 0)
        TRY(make_id(&params->board->machine_id, error));
    return params->job_size > 0 && params->job_rank == 0 ? make_id(&params->board->job_id, error)
                                                         : STATUS_OK;
}

static enum status add_stage(const struct stage_params *params, int number, struct stage **stage,
                             struct error *error)
{
    struct gpu_device *device = *params->device_state;
    if (!device) {
        TRY(gpu_device_open(number, &device, error));
        *params->device_state = device;
    }
    struct gpu_stage *gpu = calloc(1, sizeof *gpu + params->ring_count * sizeof *gpu->rings);
    if (!gpu)
        return FAIL_MEMORY(error, "the GPU stage");
    gpu->stage = (struct stage){&ops, .leave_is_certain = params->local_size == 1};
    gpu->params = *params;
    gpu->device = device;
    device->holders++;
    if (equip(gpu, error) != STATUS_OK) {
        destroy_stage(&gpu->stage);
        return error->status;
    }
    pthread_mutex_lock(&device->mutex);
    gpu->next = device->stages;
    device->stages = gpu;
    pthread_mutex_unlock(&device->mutex);
    *stage = &gpu->stage;
    return STATUS_OK;
}

static enum status open_stage(const struct stage_params *params, const void *pointer,
                              struct stage **stage, struct error *error)
{
    int count, number;
    TRY(gpu_count(&count, error));
    TRY(driver_load(error));
    const struct gpu_device *device = *params->device_state;
    if (device)
        number = device->number;
    else
        TRY(pointer ? gpu_holding(pointer, &number, error)
                    : GPU_CHECK(cudaGetDevice(&number), error));
    CUcontext before;
    enum status status = driver_visit(number, &before, error);
    if (status == STATUS_OK)
        status = add_stage(params, number, stage, error);
    driver_return(before);
    return status;
}

static const struct stage_module table = {open_stage};
MODULE_EXPORT(table);
