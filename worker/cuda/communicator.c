#include "worker/cuda/communicator.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "worker/cuda/gpu.h"

static enum status translate(ncclComm_t nccl, ncclResult_t result, struct error *error)
{
    if (result == ncclSuccess || result == ncclInProgress)
        return STATUS_OK;
    const char *detail = ncclGetLastError(nccl);
    return FAIL(error, STATUS_DEVICE, "NCCL failed: %s%s%s", ncclGetErrorString(result),
                *detail ? ": " : "", detail);
}

/* The library that is loaded may be a framework's, and older than our headers. */
static enum status check_version(struct error *error)
{
    int version;
    TRY(translate(NULL, ncclGetVersion(&version), error));
    if (version < NCCL_VERSION(2, 18, 0))
        return FAIL(error, STATUS_DEVICE,
                    "this process has loaded NCCL %d.%d, but gradsum needs 2.18 or later",
                    version / 10000, version / 100 % 100);
    return STATUS_OK;
}

enum status communicator_make_id(ncclUniqueId *id, struct error *error)
{
    TRY(check_version(error));
    return translate(NULL, ncclGetUniqueId(id), error);
}

enum status communicator_join(struct communicator *communicator, const ncclUniqueId *id, int rank,
                              int size, struct error *error)
{
    TRY(check_version(error));
    TRY_GPU(cudaGetDevice(&communicator->device), error);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return translate(NULL, ncclCommInitRankConfig(&communicator->nccl, size, *id, rank, &config),
                     error);
}

static ncclResult_t issue(ncclComm_t nccl, const struct collective_call *call, cudaStream_t stream)
{
    static const ncclDataType_t types[DTYPE_COUNT] = {
        [DTYPE_F32] = ncclFloat32, [DTYPE_F16] = ncclFloat16,     [DTYPE_BF16] = ncclBfloat16,
        [DTYPE_F64] = ncclFloat64, [DTYPE_I32] = ncclInt32,       [DTYPE_I64] = ncclInt64,
        [DTYPE_U8] = ncclUint8,    [DTYPE_SPLIT_I64] = ncclInt64,
    };
    static const ncclRedOp_t operations[REDUCE_COUNT] = {
        [REDUCE_SUM] = ncclSum,
        [REDUCE_MIN] = ncclMin,
        [REDUCE_MAX] = ncclMax,
        [REDUCE_PRODUCT] = ncclProd,
    };
    ncclDataType_t type = types[call->dtype];
    ncclRedOp_t op = operations[call->reduction];
    uint64_t count = call->dtype == DTYPE_SPLIT_I64 ? 2 * call->count : call->count;
    switch (call->kind) {
    case CALL_ALLREDUCE:
        return ncclAllReduce(call->input, call->output, count, type, op, nccl, stream);
    case CALL_REDUCE:
        return ncclReduce(call->input, call->output, count, type, op, call->root, nccl, stream);
    case CALL_REDUCE_SCATTER:
        return ncclReduceScatter(call->input, call->output, count, type, op, nccl, stream);
    case CALL_BROADCAST:
        return ncclBroadcast(call->input, call->output, count, type, call->root, nccl, stream);
    default:
        return ncclAllGather(call->input, call->output, count, type, nccl, stream);
    }
}

static void note(struct communicator *communicator, ncclResult_t result)
{
    if (result == ncclSuccess || result == ncclInProgress || communicator->failure != ncclSuccess)
        return;
    communicator->failure = result;
    communicator->failed_at = clock_now();
}

void communicator_call(struct communicator *communicator, const struct collective_call *call,
                       cudaStream_t stream)
{
    note(communicator, issue(communicator->nccl, call, stream));
}

static enum status report(const struct communicator *communicator, struct error *error)
{
    ncclResult_t failure = communicator->failure;
    bool may_be_peer = failure == ncclRemoteError || failure == ncclSystemError;
    if (may_be_peer && clock_now() < communicator->failed_at + GPU_PATIENCE)
        return STATUS_PENDING;
    enum status status = translate(communicator->nccl, failure, error);
    if (failure == ncclInvalidUsage && !communicator->joined)
        error_prefix(error, "does another rank use GPU %d too? ", communicator->device);
    return status;
}

enum status communicator_poll(struct communicator *communicator, struct error *error)
{
    ncclResult_t state = ncclSuccess;
    note(communicator, ncclCommGetAsyncError(communicator->nccl, &state));
    note(communicator, state);
    TRY(report(communicator, error));
    if (state == ncclInProgress)
        return STATUS_PENDING;
    communicator->joined = true;
    return STATUS_OK;
}

enum status communicator_check(struct communicator *communicator, struct error *error)
{
    enum status status = communicator->joined ? communicator_poll(communicator, error) : STATUS_OK;
    return communicator->failure == ncclSuccess ? STATUS_OK : status;
}

struct departure {
    struct communicator communicator;
    bool idle;
};

/* An abort makes no call to CUDA first, which could wait for the very kernel that it is to end. */
static void *depart(void *argument)
{
    struct departure departure = *(struct departure *)argument;
    free(argument);
    if (departure.idle) {
        cudaSetDevice(departure.communicator.device);
        ncclCommDestroy(departure.communicator.nccl);
    } else {
        ncclCommAbort(departure.communicator.nccl);
    }
    return NULL;
}

void communicator_begin_leaving(struct communicator *communicator, bool idle)
{
    if (!communicator->nccl || communicator->leaving.has_started)
        return;
    struct departure *departure = malloc(sizeof *departure);
    if (!departure)
        return;
    *departure = (struct departure){*communicator, idle};
    communicator->leaving = gpu_start_clean_up(depart, departure);
}

void communicator_leave(struct communicator *communicator, bool idle)
{
    communicator_begin_leaving(communicator, idle);
    if (communicator->nccl && !gpu_await_clean_up(communicator->leaving))
        log_warning("NCCL did not stop within %g s, and is left as it is", GPU_PATIENCE);
    *communicator = (struct communicator){0};
}
