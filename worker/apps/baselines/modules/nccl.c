/* nccl.so: ncclAllReduce across all ranks, on a stream of its own. */
#include "common/base/clock.h"
#include "common/base/module.h"
#include "worker/apps/baselines/module.h"
#include "worker/cuda/communicator.h"
#include "worker/cuda/convert.h"
#include "worker/cuda/gpu.h"

static struct {
    const struct module_setup *setup;
    struct communicator communicator;
    cudaStream_t stream;
    cudaEvent_t input_ready;
    bool idle;
    void *narrowed; /* or NULL. Sums take turns on the stream, so one buffer serves them all. */
} self;

typedef enum status condition(struct error *error);

static enum status accepted(struct error *error)
{
    return communicator_poll(&self.communicator, error);
}

static enum status summed(struct error *error)
{
    TRY(communicator_check(&self.communicator, error));
    return GPU_CHECK(cudaStreamQuery(self.stream), error);
}

/* By polling, since nothing could call the host back from a wait inside CUDA or NCCL. */
static enum status wait_until(condition *reached, struct error *error)
{
    double since = clock_now();
    enum status status;
    while ((status = reached(error)) == STATUS_PENDING) {
        TRY(interrupt_check(self.setup->interrupt, error));
        gpu_pause(since);
    }
    return status;
}

static enum status connect_ranks(const struct module_setup *setup, struct error *error)
{
    const struct ranks *ranks = &setup->ranks;
    self.setup = setup;
    TRY(gpu_create_urgent_stream(&self.stream, error));
    TRY(gpu_create_event(&self.input_ready, error));
    ncclUniqueId id = {0};
    if (ranks->rank == 0)
        TRY(communicator_make_id(&id, error));
    TRY(ranks_broadcast(ranks, &id, sizeof id, error));
    TRY(communicator_join(&self.communicator, &id, ranks->rank, ranks->size, error));
    TRY(wait_until(accepted, error));
    self.idle = true;
    if (setup->wire_dtype == setup->dtype)
        return STATUS_OK;
    TRY_GPU(cudaMalloc(&self.narrowed, setup->most_count * dtype_size(setup->wire_dtype)), error);
    return GPU_CHECK(convert_load(self.stream), error);
}

static enum status sum_in_place(void *elements, uint64_t count, struct error *error)
{
    struct collective_call call = {
        CALL_ALLREDUCE, elements, elements, count, self.setup->wire_dtype, .reduction = REDUCE_SUM};
    communicator_call(&self.communicator, &call, self.stream);
    return wait_until(accepted, error);
}

static enum status sum_narrowed(void *elements, uint64_t count, struct error *error)
{
    enum dtype wide = self.setup->dtype, narrow = self.setup->wire_dtype;
    struct conversion there = {self.narrowed, elements, narrow, wide, .count = count};
    struct conversion back = {elements, self.narrowed, wide, narrow, .count = count};
    TRY_GPU(convert(&there, self.stream), error);
    TRY(sum_in_place(self.narrowed, count, error));
    return GPU_CHECK(convert(&back, self.stream), error);
}

static enum status allreduce(void *elements, uint64_t count, void *stream, struct error *error)
{
    self.idle = false;
    TRY_GPU(cudaEventRecord(self.input_ready, stream), error);
    TRY_GPU(cudaStreamWaitEvent(self.stream, self.input_ready, 0), error);
    return (self.narrowed ? sum_narrowed : sum_in_place)(elements, count, error);
}

static enum status finish(struct error *error)
{
    TRY(wait_until(summed, error));
    self.idle = true;
    return STATUS_OK;
}

static void disconnect(void)
{
    communicator_leave(&self.communicator, self.idle);
    if (self.narrowed && self.idle) /* freeing waits for work that may never end */
        cudaFree(self.narrowed);
    if (self.input_ready)
        cudaEventDestroy(self.input_ready);
    if (self.stream)
        cudaStreamDestroy(self.stream);
}

static const struct baseline_module library = {
    .open = connect_ranks,
    .allreduce = allreduce,
    .finish = finish,
    .close = disconnect,
};

MODULE_EXPORT(library);
