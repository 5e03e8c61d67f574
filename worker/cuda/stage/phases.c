#include "worker/cuda/gpu.h"
#include "worker/cuda/stage/gpu_stage.h"
#include "worker/cuda/stage/hop.h"

static bool has_siblings(const struct gpu_stage *gpu)
{
    return gpu->params.local_size > 1;
}

/* Outputs are written on one stream only, so its end is the end of every operation so far. */
static cudaStream_t output_stream(const struct gpu_stage *gpu)
{
    return gpu->streams[has_siblings(gpu) ? STREAM_HOPS : STREAM_TO_DEVICE];
}

static char *slice_in(char *slices, const struct gpu_stage *gpu, const struct step *step)
{
    if (!slices)
        return NULL;
    return slices + step->ring * gpu_stage_ring_bytes(&gpu->params) +
           step->staging_offset / gpu->params.local_size;
}

static struct hop_site site_of(const struct gpu_stage *gpu, const struct step *step)
{
    return (struct hop_site){gpu->params.local_rank, gpu->params.local_size, gpu->scratch,
                             slice_in(gpu->device_slices, gpu, step)};
}

static enum status hand_over(struct gpu_stage *gpu, enum stream_job from, enum stream_job to,
                             struct error *error)
{
    TRY_GPU(cudaEventRecord(gpu->handover, gpu->streams[from]), error);
    return GPU_CHECK(cudaStreamWaitEvent(gpu->streams[to], gpu->handover, 0), error);
}

static enum status copy_slice(struct gpu_stage *gpu, const struct step *step, void *to,
                              const void *from, enum cudaMemcpyKind kind, struct error *error)
{
    enum stream_job job = kind == cudaMemcpyDeviceToHost ? STREAM_TO_HOST : STREAM_TO_DEVICE;
    size_t bytes = step->slice_count * dtype_size(step->carried);
    if (bytes == 0 || to == from)
        return STATUS_OK;
    return GPU_CHECK(cudaMemcpyAsync(to, from, bytes, kind, gpu->streams[job]), error);
}

/* Not before the first step: only then have all local ranks opened their stages. */
static enum status join_siblings(struct gpu_stage *gpu, struct error *error)
{
    const struct stage_params *params = &gpu->params;
    if (!has_siblings(gpu) || gpu->communicator.joined)
        return STATUS_OK;
    if (!gpu->communicator.nccl)
        TRY(communicator_join(&gpu->communicator, &gpu_stage_board(gpu)->id,
                              (int)params->local_rank, (int)params->local_size, error));
    return communicator_poll(&gpu->communicator, error);
}

/* Repeated for as long as NCCL has not put its call on the stream. */
static enum status start_hop(struct gpu_stage *gpu, struct hop hop, struct error *error)
{
    cudaStream_t stream = gpu->streams[STREAM_HOPS];
    if (!gpu->calling) {
        TRY_GPU(convert(&hop.before, stream), error);
        communicator_call(&gpu->communicator, &hop.call, stream);
        gpu->calling = true;
    }
    TRY(communicator_poll(&gpu->communicator, error));
    gpu->calling = false;
    return GPU_CHECK(convert(&hop.after, stream), error);
}

static enum status mark(struct gpu_stage *gpu, struct step *step, cudaStream_t stream,
                        struct error *error)
{
    struct ticket *ticket;
    TRY(tickets_take(&gpu->tickets, stream, &ticket, error));
    step->marker = ticket;
    return STATUS_OK;
}

enum status gpu_stage_enter(struct stage *stage, struct step *step, struct error *error)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    if (step->count == 0)
        return STATUS_OK;
    TRY_GPU(cudaSetDevice(gpu->device), error);
    TRY(join_siblings(gpu, error));
    if (!gpu->params.has_lanes || step->source == STEP_NONE)
        return STATUS_OK;

    const void *slice = step->input;
    if (has_siblings(gpu)) {
        struct hop_site site = site_of(gpu, step);
        TRY(start_hop(gpu, hop_to_slices(&site, step), error));
        TRY(hand_over(gpu, STREAM_HOPS, STREAM_TO_HOST, error));
        slice = site.slice;
    }
    TRY(copy_slice(gpu, step, slice_in(gpu->host_slices, gpu, step), slice, cudaMemcpyDeviceToHost,
                   error));
    return mark(gpu, step, gpu->streams[STREAM_TO_HOST], error);
}

enum status gpu_stage_combine(struct stage *stage, struct step *step, struct error *error)
{
    (void)error;
    struct gpu_stage *gpu = gpu_stage_of(stage);
    char *results = gpu->host_results ? gpu->host_results : gpu->host_slices;
    step->lane_input = slice_in(gpu->host_slices, gpu, step);
    step->lane_output = slice_in(results, gpu, step);
    return STATUS_OK;
}

static enum status leave_alone(struct gpu_stage *gpu, const struct step *step, struct error *error)
{
    if (!gpu->params.has_lanes)
        return copy_slice(gpu, step, step->output, step->input, cudaMemcpyDeviceToDevice, error);
    return copy_slice(gpu, step, step->output, step->lane_output, cudaMemcpyHostToDevice, error);
}

/* A machine that is the whole job does all its work in this phase. */
static enum status leave_together(struct gpu_stage *gpu, const struct step *step,
                                  struct error *error)
{
    struct hop_site site = site_of(gpu, step);
    if (!gpu->params.has_lanes)
        return start_hop(gpu, hop_to_outputs(&site, step), error);
    if (!gpu->calling) {
        TRY(copy_slice(gpu, step, site.slice, step->lane_output, cudaMemcpyHostToDevice, error));
        TRY(hand_over(gpu, STREAM_TO_DEVICE, STREAM_HOPS, error));
    }
    return start_hop(gpu, hop_from_slices(&site, step), error);
}

enum status gpu_stage_leave(struct stage *stage, struct step *step, struct error *error)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    if (step->count == 0 || step->target == STEP_NONE)
        return STATUS_OK;
    TRY(has_siblings(gpu) ? leave_together(gpu, step, error) : leave_alone(gpu, step, error));
    return mark(gpu, step, output_stream(gpu), error);
}

enum status gpu_stage_test(struct stage *stage, struct step *step, struct error *error)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    struct ticket *ticket = step->marker;
    if (!ticket)
        return STATUS_OK;
    /* In this order, so that whatever ended the work early has left its trace. A sibling aborts
     * only once the job has failed, so the cause is on its way here too. */
    cudaError_t progress = cudaEventQuery(ticket->event);
    TRY(communicator_check(&gpu->communicator, error));
    TRY(gpu_check(progress, "cudaEventQuery", error));
    if (has_siblings(gpu) && gpu_stage_board(gpu)->has_aborted)
        return STATUS_PENDING;
    tickets_return(&gpu->tickets, ticket);
    step->marker = NULL;
    return STATUS_OK;
}

enum status gpu_stage_test_input(struct stage *stage, struct ticket *ticket, struct error *error)
{
    /* The thread's first call to CUDA would otherwise make a context on GPU 0. */
    TRY_GPU(cudaSetDevice(gpu_stage_of(stage)->device), error);
    return GPU_CHECK(cudaEventQuery(ticket->event), error);
}

enum status gpu_stage_seal(struct stage *stage, struct ticket *ticket, struct error *error)
{
    return GPU_CHECK(cudaEventRecord(ticket->event, output_stream(gpu_stage_of(stage))), error);
}
