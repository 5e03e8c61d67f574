/* nccl.so: NCCL's collectives across all ranks, on a stream of its own. */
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

/* NCCL has had it since 2.28, and this module also loads with earlier releases.
 * NOLINTNEXTLINE(readability-redundant-declaration) */
__attribute__((weak)) ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count,
                                                ncclDataType_t datatype, ncclComm_t comm,
                                                cudaStream_t stream);

static enum status issue_all_to_all(const struct op_call *call, struct error *error)
{
    if (!ncclAlltoAll)
        return FAIL(error, STATUS_UNSUPPORTED, "an all-to-all needs NCCL 2.28 or later");
    ncclResult_t result =
        ncclAlltoAll(call->input, call->output, call->count * dtype_size(self.setup->dtype),
                     ncclUint8, self.communicator.nccl, self.stream);
    if (result != ncclSuccess && result != ncclInProgress)
        return FAIL(error, STATUS_DEVICE, "NCCL failed: %s", ncclGetErrorString(result));
    return wait_until(accepted, error);
}

static enum status issue(const struct op_call *call, struct error *error)
{
    static const enum call_kind kinds[] = {
        [OP_ALLREDUCE] = CALL_ALLREDUCE,           [OP_REDUCE] = CALL_REDUCE,
        [OP_REDUCE_SCATTER] = CALL_REDUCE_SCATTER, [OP_BROADCAST] = CALL_BROADCAST,
        [OP_ALLGATHER] = CALL_ALLGATHER,
    };
    if (call->kind == OP_ALL_TO_ALL)
        return issue_all_to_all(call, error);
    struct collective_call translated = {
        kinds[call->kind],      call->input, call->output, call->count,
        self.setup->wire_dtype, REDUCE_SUM,  OP_ROOT};
    communicator_call(&self.communicator, &translated, self.stream);
    return wait_until(accepted, error);
}

static enum status sum_narrowed(void *elements, uint64_t count, struct error *error)
{
    enum dtype wide = self.setup->dtype, narrow = self.setup->wire_dtype;
    struct conversion there = {self.narrowed, elements, narrow, wide, .count = count};
    struct conversion back = {elements, self.narrowed, wide, narrow, .count = count};
    TRY_GPU(convert(&there, self.stream), error);
    TRY(issue(&(struct op_call){OP_ALLREDUCE, self.narrowed, self.narrowed, count}, error));
    return GPU_CHECK(convert(&back, self.stream), error);
}

static enum status call_one(const struct op_call *call, void *stream, struct error *error)
{
    self.idle = false;
    TRY_GPU(cudaEventRecord(self.input_ready, stream), error);
    TRY_GPU(cudaStreamWaitEvent(self.stream, self.input_ready, 0), error);
    return self.narrowed ? sum_narrowed(call->output, call->count, error) : issue(call, error);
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
    .call = call_one,
    .finish = finish,
    .close = disconnect,
};

MODULE_EXPORT(library);
