/* The work that the launcher enqueues for each phase of a step. */
#include "worker/cuda/stage/nccl_calls.h"
#include "worker/cuda/stage/slices.h"

static bool has_siblings(const struct gpu_stage *gpu)
{
    return gpu->params.local_size > 1;
}

static cudaStream_t stream_of(const struct gpu_stage *gpu, enum stream_job job)
{
    return gpu->device->streams[job];
}

/* A stage's leaves all end on one stream, so the end of one is the end of all before it. A group
 * within a machine keeps off the copies' streams, where the gates of other groups stand. */
static enum stream_job last_job(const struct gpu_stage *gpu)
{
    return has_siblings(gpu) || gpu->params.job_size || !gpu->params.has_lanes ? STREAM_HOPS
                                                                               : STREAM_TO_DEVICE;
}

static struct hop_site site_of(const struct gpu_stage *gpu, const struct step *step)
{
    return (struct hop_site){gpu->params.local_rank, gpu->params.local_size, gpu->scratch,
                             gpu_stage_slice(gpu, gpu->device_slices, step)};
}

static enum status record(cudaEvent_t *event, cudaStream_t stream, struct error *error)
{
    if (!*event)
        TRY(gpu_create_event(event, error));
    return GPU_CHECK(cudaEventRecord(*event, stream), error);
}

static enum status await(cudaEvent_t event, cudaStream_t stream, struct error *error)
{
    return event ? GPU_CHECK(cudaStreamWaitEvent(stream, event, 0), error) : STATUS_OK;
}

static enum status hand_over(struct gpu_stage *gpu, enum stream_job from, enum stream_job to,
                             struct error *error)
{
    if (from == to)
        return STATUS_OK;
    TRY(record(&gpu->device->handover, stream_of(gpu, from), error));
    return await(gpu->device->handover, stream_of(gpu, to), error);
}

static enum status copy(const struct gpu_stage *gpu, void *to, const void *from, uint64_t bytes,
                        enum stream_job job, struct error *error)
{
    static const enum cudaMemcpyKind kinds[STREAM_COUNT] = {
        [STREAM_TO_HOST] = cudaMemcpyDeviceToHost,
        [STREAM_TO_DEVICE] = cudaMemcpyHostToDevice,
        [STREAM_HOPS] = cudaMemcpyDeviceToDevice,
    };
    if (bytes == 0 || to == from)
        return STATUS_OK;
    return GPU_CHECK(cudaMemcpyAsync(to, from, bytes, kinds[job], stream_of(gpu, job)), error);
}

static enum status copy_out(struct gpu_stage *gpu, const struct step *step, struct error *error)
{
    const struct mirror *mirror = step->ticket->now.input;
    if (mirror)
        return copy(gpu, mirror->host, mirror->buffer, mirror->bytes, STREAM_TO_HOST, error);
    if (step->source == STEP_NONE)
        return STATUS_OK;
    return slice_to_host(gpu, step, has_siblings(gpu) ? site_of(gpu, step).slice : step->input,
                         error);
}

enum status gpu_launch_enter(const struct launch *launch, struct error *error)
{
    struct gpu_stage *gpu = launch->gpu;
    const struct step *step = &launch->step;
    struct ring *ring = &gpu->rings[step->ring];
    enum stream_job first = last_job(gpu) == STREAM_HOPS ? STREAM_HOPS : STREAM_TO_HOST;
    if (launch->awaits_input)
        TRY(await(step->ticket->event, stream_of(gpu, first), error));
    if (!gpu_stage_uses_host(gpu, step))
        return STATUS_OK;
    if (launch->awaits_leaves)
        TRY(await(ring->early_leave, stream_of(gpu, first), error));

    struct hop_site site = site_of(gpu, step);
    if (step->nccl_count > 0)
        TRY(run_hop(gpu, SPAN_JOB, hop_across(&site, step, gpu->params.job_size), error));
    if (has_siblings(gpu) && step->count > 0 && step->source != STEP_NONE)
        TRY(run_hop(gpu, SPAN_MACHINE, hop_to_slices(&site, step), error));
    TRY(hand_over(gpu, first, STREAM_TO_HOST, error));
    TRY(copy_out(gpu, step, error));
    cudaStream_t stream = stream_of(gpu, STREAM_TO_HOST);
    TRY(flag_enqueue_write(&ring->flags->entered, step->entered_at, stream, error));
    return record(&ring->entries[step->entered_at % ENTRY_EVENTS], stream, error);
}

/* The gate opens only after the step has entered, and CUDA asks to be told so by an event. */
static enum status add_gate(struct gpu_stage *gpu, const struct step *step, struct error *error)
{
    struct ring *ring = &gpu->rings[step->ring];
    cudaStream_t stream = stream_of(gpu, STREAM_TO_DEVICE);
    TRY(await(ring->entries[step->entered_at % ENTRY_EVENTS], stream, error));
    return flag_enqueue_wait(&ring->flags->combined, step->combined_at, stream, error);
}

static enum status leave_from_host(struct gpu_stage *gpu, const struct step *step,
                                   struct error *error)
{
    const struct mirror *mirror = step->ticket->now.output;
    struct hop_site site = site_of(gpu, step);
    bool has_slices = step->count > 0 && step->target != STEP_NONE;
    if (step->leaves_early)
        TRY(add_gate(gpu, step, error));
    if (mirror)
        TRY(copy(gpu, mirror->buffer, mirror->host, mirror->bytes, STREAM_TO_DEVICE, error));
    if (has_slices)
        TRY(slice_from_host(gpu, step, has_siblings(gpu) ? site.slice : step->output, error));
    TRY(hand_over(gpu, STREAM_TO_DEVICE, last_job(gpu), error));
    return has_slices && has_siblings(gpu)
               ? run_hop(gpu, SPAN_MACHINE, hop_from_slices(&site, step), error)
               : STATUS_OK;
}

/* A machine that is the whole job does all its work in this phase. */
static enum status leave_from_inputs(struct gpu_stage *gpu, const struct step *step,
                                     struct error *error)
{
    struct hop_site site = site_of(gpu, step);
    if (has_siblings(gpu) && step->count > 0)
        return run_hop(gpu, SPAN_MACHINE, hop_to_outputs(&site, step), error);
    return copy(gpu, step->output, step->input, step->count * dtype_size(step->dtype), STREAM_HOPS,
                error);
}

enum status gpu_launch_leave(const struct launch *launch, struct error *error)
{
    struct gpu_stage *gpu = launch->gpu;
    const struct step *step = &launch->step;
    struct ring *ring = &gpu->rings[step->ring];
    cudaStream_t stream = stream_of(gpu, last_job(gpu));
    TRY(gpu_stage_uses_host(gpu, step) ? leave_from_host(gpu, step, error)
                                       : leave_from_inputs(gpu, step, error));
    TRY(flag_enqueue_write(&ring->flags->left, step->left_at, stream, error));
    if (step->leaves_early)
        TRY(record(&ring->early_leave, stream, error));
    if (!step->is_last)
        return STATUS_OK;
    TRY(record(&step->ticket->event, stream, error));
    step->ticket->is_launched = true;
    return STATUS_OK;
}

enum status gpu_launch_delivery(const struct launch *launch, struct error *error)
{
    struct ticket *ticket = launch->step.ticket;
    const struct mirror *mirror = ticket->now.output;
    TRY(copy(launch->gpu, mirror->buffer, mirror->host, mirror->bytes, STREAM_TO_DEVICE, error));
    TRY(flag_enqueue_write(&ticket->flags->delivered, ticket->use,
                           stream_of(launch->gpu, STREAM_TO_DEVICE), error));
    ticket->is_launched = true;
    return STATUS_OK;
}
