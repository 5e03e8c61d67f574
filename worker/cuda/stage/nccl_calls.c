#include "worker/cuda/stage/nccl_calls.h"

#include "common/base/clock.h"

typedef enum status nccl_action(struct gpu_stage *gpu, enum span span,
                                const struct collective_call *call, struct error *error);

static enum status issue(struct gpu_stage *gpu, enum span span, const struct collective_call *call,
                         struct error *error)
{
    (void)error;
    communicator_call(&gpu->communicators[span], call, gpu->device->streams[STREAM_HOPS]);
    return STATUS_OK;
}

static enum status poll(struct gpu_stage *gpu, enum span span, const struct collective_call *call,
                        struct error *error)
{
    (void)call;
    return gpu->communicators[span].nccl ? communicator_poll(&gpu->communicators[span], error)
                                         : STATUS_OK;
}

/* Not before the first step: only then is the id on the board, and are all ranks sure to come. */
static enum status join(struct gpu_stage *gpu, enum span span, const struct collective_call *call,
                        struct error *error)
{
    const struct stage_params *params = &gpu->params;
    const struct {
        const struct nccl_id *id;
        uint32_t rank, size;
    } seats[SPAN_COUNT] = {
        [SPAN_MACHINE] = {&params->board->machine_id, params->local_rank, params->local_size},
        [SPAN_JOB] = {&params->board->job_id, params->job_rank, params->job_size},
    };
    struct communicator *communicator = &gpu->communicators[span];
    if (!communicator->nccl)
        TRY(communicator_join(communicator, (const ncclUniqueId *)seats[span].id,
                              (int)seats[span].rank, (int)seats[span].size, error));
    return communicator->joined ? STATUS_OK : poll(gpu, span, call, error);
}

/* Repeats the action while it is pending. */
static enum status use_nccl(struct gpu_stage *gpu, enum span span, nccl_action *action,
                            const struct collective_call *call, struct error *error)
{
    struct gpu_device *device = gpu->device;
    for (double since = clock_now(); !device->is_aborted; gpu_pause(since)) {
        pthread_mutex_lock(&device->nccl_use);
        enum status status = device->is_aborted ? STATUS_PENDING : action(gpu, span, call, error);
        pthread_mutex_unlock(&device->nccl_use);
        if (status != STATUS_PENDING)
            return status;
    }
    return FAIL(error, STATUS_ABORTED, "the job has failed");
}

enum status run_hop(struct gpu_stage *gpu, enum span span, struct hop hop, struct error *error)
{
    cudaStream_t stream = gpu->device->streams[STREAM_HOPS];
    TRY(use_nccl(gpu, span, join, NULL, error));
    TRY_GPU(convert(&hop.before, stream), error);
    for (uint32_t turn = 0; turn < max_u64(hop.turns, 1); turn++) {
        struct conversion fold = hop.fold;
        fold.fold = turn > 0 ? fold.fold : 0;
        hop.call.root = hop.turns ? (int)turn : hop.call.root;
        TRY(use_nccl(gpu, span, issue, &hop.call, error));
        TRY(use_nccl(gpu, span, poll, NULL, error));
        TRY_GPU(convert(&fold, stream), error);
    }
    return GPU_CHECK(convert(&hop.after, stream), error);
}

enum status gpu_launch_check(const struct launch *launch, struct error *error)
{
    struct gpu_stage *gpu = launch->gpu;
    gpu->is_checking = false;
    for (int span = 0; span < SPAN_COUNT; span++)
        TRY(use_nccl(gpu, span, poll, NULL, error));
    enum status status = GPU_CHECK(cudaEventQuery(gpu->device->handover), error);
    return status == STATUS_PENDING ? STATUS_OK : status;
}
