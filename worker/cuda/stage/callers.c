#include "worker/cuda/gpu.h"
#include "worker/cuda/stage/gpu_stage.h"

enum status gpu_holding(const void *pointer, int *device, struct error *error)
{
    struct cudaPointerAttributes attributes;
    TRY_GPU(cudaPointerGetAttributes(&attributes, pointer), error);
    if (attributes.type != cudaMemoryTypeDevice && attributes.type != cudaMemoryTypeManaged)
        return FAIL(error, STATUS_ARGUMENT,
                    "the options say GRADSUM_MEMORY_CUDA, but the buffer at %p is in host memory",
                    pointer);
    *device = attributes.device;
    return STATUS_OK;
}

enum status gpu_visit(int device, int *before, struct error *error)
{
    TRY_GPU(cudaGetDevice(before), error);
    return *before == device ? STATUS_OK : GPU_CHECK(cudaSetDevice(device), error);
}

void gpu_return(int device, int before)
{
    if (before != device)
        cudaSetDevice(before);
}

static enum status check_buffer(const struct gpu_stage *gpu, const void *buffer,
                                struct error *error)
{
    int device = gpu->device;
    if (buffer)
        TRY(gpu_holding(buffer, &device, error));
    if (device != gpu->device)
        return FAIL(error, STATUS_ARGUMENT,
                    "the buffer is on GPU %d, but this process uses GPU %d, that of its first "
                    "operation; run one process for each GPU",
                    device, gpu->device);
    return STATUS_OK;
}

/* A graph would replay the work around an operation, but not the operation. */
static enum status mark_input(struct gpu_stage *gpu, cudaStream_t stream, struct ticket **ticket,
                              struct error *error)
{
    enum cudaStreamCaptureStatus capture;
    TRY_GPU(cudaStreamIsCapturing(stream, &capture), error);
    if (capture != cudaStreamCaptureStatusNone)
        return FAIL(error, STATUS_ARGUMENT,
                    "an operation cannot be captured in a CUDA graph; end the capture before it");
    return tickets_take(&gpu->tickets, stream, ticket, error);
}

/* A stream of NULL is the current device's, so both of these visit the stage's GPU. */
enum status gpu_stage_capture(struct stage *stage, const void *input, const void *output,
                              void *stream, struct ticket **ticket, struct error *error)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    TRY(check_buffer(gpu, input, error));
    TRY(check_buffer(gpu, output, error));
    int before;
    TRY(gpu_visit(gpu->device, &before, error));
    enum status status = mark_input(gpu, stream, ticket, error);
    gpu_return(gpu->device, before);
    if (status == STATUS_DEVICE)
        error_prefix(error, "cannot use the options' stream on GPU %d: ", gpu->device);
    return status;
}

enum status gpu_stage_stream_wait(struct stage *stage, struct ticket *ticket, void *stream,
                                  struct error *error)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    int before;
    TRY(gpu_visit(gpu->device, &before, error));
    enum status status = GPU_CHECK(cudaStreamWaitEvent(stream, ticket->event, 0), error);
    gpu_return(gpu->device, before);
    return status;
}

void gpu_stage_release(struct stage *stage, struct ticket *ticket)
{
    tickets_return(&gpu_stage_of(stage)->tickets, ticket);
}
