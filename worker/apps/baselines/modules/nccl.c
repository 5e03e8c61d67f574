#include "worker/apps/baselines/module.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/module.h"
#include "worker/cuda/communicator.h"
#include "worker/cuda/convert.h"
#include "worker/cuda/gpu.h"

struct ring {
    struct communicator communicator;
    struct interrupt interrupt;
    cudaStream_t stream;
    cudaEvent_t input_ready;
    bool idle;

    /* Sums take turns on the stream, so one buffer serves them all. */
    void *narrowed; /* or NULL */
    enum dtype narrow_type;
};

typedef enum status condition(struct ring *ring, struct error *error);

static enum status accepted(struct ring *ring, struct error *error)
{
    return communicator_poll(&ring->communicator, error);
}

static enum status summed(struct ring *ring, struct error *error)
{
    TRY(communicator_check(&ring->communicator, error));
    return GPU_CHECK(cudaStreamQuery(ring->stream), error);
}

/* By polling, since nothing could call the host back from a wait inside CUDA or NCCL. */
static enum status wait_until(condition *reached, struct ring *ring, struct error *error)
{
    double since = clock_now();
    enum status status;
    while ((status = reached(ring, error)) == STATUS_PENDING) {
        TRY(interrupt_check(ring->interrupt, error));
        gpu_pause(since);
    }
    return status;
}

static enum status ring_open(const struct ring_members *members, struct ring **result,
                             struct error *error)
{
    struct ring *ring = *result = calloc(1, sizeof *ring);
    if (!ring)
        return FAIL_MEMORY(error, "the NCCL baseline");
    ring->interrupt = members->interrupt;
    TRY(gpu_create_urgent_stream(&ring->stream, error));
    TRY(gpu_create_event(&ring->input_ready, error));
    ncclUniqueId id = {0};
    if (members->rank == 0)
        TRY(communicator_make_id(&id, error));
    TRY(members->share(members->interrupt.owner, &id, sizeof id, error));
    TRY(communicator_join(&ring->communicator, &id, members->rank, members->size, error));
    TRY(wait_until(accepted, ring, error));
    ring->idle = true;
    return STATUS_OK;
}

static enum status ring_narrow(struct ring *ring, enum dtype type, uint64_t count,
                               struct error *error)
{
    ring->narrow_type = type;
    TRY_GPU(cudaMalloc(&ring->narrowed, count * dtype_size(type)), error);
    return GPU_CHECK(convert_load(ring->stream), error);
}

static enum status sum_in_place(struct ring *ring, void *buffer, uint64_t count, enum dtype dtype,
                                struct error *error)
{
    struct collective_call call = {CALL_ALLREDUCE, buffer, buffer,
                                   count,          dtype,  .reduction = REDUCE_SUM};
    communicator_call(&ring->communicator, &call, ring->stream);
    return wait_until(accepted, ring, error);
}

static enum status sum_narrowed(struct ring *ring, void *buffer, uint64_t count,
                                struct error *error)
{
    struct conversion there = {ring->narrowed, buffer, ring->narrow_type, DTYPE_F32,
                               .count = count};
    struct conversion back = {buffer, ring->narrowed, DTYPE_F32, ring->narrow_type, .count = count};
    TRY_GPU(convert(&there, ring->stream), error);
    TRY(sum_in_place(ring, ring->narrowed, count, ring->narrow_type, error));
    return GPU_CHECK(convert(&back, ring->stream), error);
}

static enum status ring_start(struct ring *ring, void *buffer, uint64_t count, enum dtype dtype,
                              void *stream, struct error *error)
{
    ring->idle = false;
    TRY_GPU(cudaEventRecord(ring->input_ready, stream), error);
    TRY_GPU(cudaStreamWaitEvent(ring->stream, ring->input_ready, 0), error);
    if (ring->narrowed && dtype == DTYPE_F32)
        return sum_narrowed(ring, buffer, count, error);
    return sum_in_place(ring, buffer, count, dtype, error);
}

static enum status ring_finish(struct ring *ring, struct error *error)
{
    TRY(wait_until(summed, ring, error));
    ring->idle = true;
    return STATUS_OK;
}

static void ring_close(struct ring *ring)
{
    communicator_leave(&ring->communicator, ring->idle);
    if (ring->narrowed && ring->idle) /* freeing waits for work that may never end */
        cudaFree(ring->narrowed);
    if (ring->input_ready)
        cudaEventDestroy(ring->input_ready);
    if (ring->stream)
        cudaStreamDestroy(ring->stream);
    free(ring);
}

static const struct baseline_module table = {ring_open, ring_narrow, ring_start, ring_finish,
                                             ring_close};
MODULE_EXPORT(table);
