#include "worker/cuda/stage/device/driver.h"
#include "worker/cuda/stage/device/trap.h"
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

static enum status check_buffer(const struct gpu_stage *gpu, const void *buffer,
                                struct error *error)
{
    int device = gpu->device->number;
    if (buffer)
        TRY(gpu_holding(buffer, &device, error));
    if (device != gpu->device->number)
        return FAIL(error, STATUS_ARGUMENT,
                    "the buffer is on GPU %d, but this process uses GPU %d, that of its first "
                    "operation; run one process for each GPU",
                    device, gpu->device->number);
    return STATUS_OK;
}

/* A send needs nothing more of the GPU, so its buffer is free as soon as it has been copied. */
static enum status copy_send(struct ticket *ticket, cudaStream_t producer, struct error *error)
{
    const struct mirror *mirror = ticket->now.input;
    cudaStream_t stream = ticket->now.device->streams[STREAM_SENDS];
    TRY_GPU(cudaEventRecord(ticket->event, producer), error);
    TRY_GPU(cudaStreamWaitEvent(stream, ticket->event, 0), error);
    TRY_GPU(cudaMemcpyAsync(mirror->host, mirror->buffer, mirror->bytes, cudaMemcpyDeviceToHost,
                            stream),
            error);
    return STATUS_OK;
}

static enum status mark_input(struct gpu_stage *gpu, struct submission *submission,
                              struct ticket *ticket, struct error *error)
{
    struct gpu_device *device = gpu->device;
    struct ticket_use *now = &ticket->now;
    now->device = device;
    now->travels_as_messages = submission->travels_as_messages;
    now->is_certain = submission->ring == NO_RING;
    if (submission->ring != NO_RING) {
        now->unsealed_in = &gpu->rings[submission->ring];
        device->unsealed++;
        now->unsealed_in->unsealed++;
    }
    if (now->travels_as_messages) {
        TRY(mirrors_take(&device->mirrors, submission->input, submission->input_bytes, &now->input,
                         error));
        TRY(mirrors_take(&device->mirrors, submission->output, submission->output_bytes,
                         &now->output, error));
        submission->host_input = now->input ? now->input->host : NULL;
        submission->host_output = now->output ? now->output->host : NULL;
    }
    cudaStream_t stream = submission->stream;
    if (submission->ring == NO_RING && now->input) {
        TRY(copy_send(ticket, stream, error));
        stream = device->streams[STREAM_SENDS];
    }
    TRY(flag_enqueue_write(&ticket->flags->ready, ticket->use, stream, error));
    return GPU_CHECK(cudaEventRecord(ticket->event, stream), error);
}

/* A graph would replay the work around an operation, but not the operation. */
static enum status refuse_graph(cudaStream_t stream, struct error *error)
{
    enum cudaStreamCaptureStatus capture;
    TRY_GPU(cudaStreamIsCapturing(stream, &capture), error);
    if (capture != cudaStreamCaptureStatusNone)
        return FAIL(error, STATUS_ARGUMENT,
                    "an operation cannot be captured in a CUDA graph; end the capture before it");
    return STATUS_OK;
}

static enum status issue_ticket(struct gpu_stage *gpu, struct submission *submission,
                                struct ticket **issued, struct error *error)
{
    struct ticket *ticket;
    TRY(check_buffer(gpu, submission->input, error));
    TRY(check_buffer(gpu, submission->output, error));
    TRY(refuse_graph(submission->stream, error));
    TRY(tickets_take(&gpu->device->tickets, &ticket, error));
    enum status status = mark_input(gpu, submission, ticket, error);
    if (status == STATUS_OK) {
        *issued = ticket;
    } else {
        ticket->flags->ready = ticket->use;
        gpu_stage_release(ticket, false);
    }
    return status;
}

/* A stream of NULL is the current device's, so this and the wait visit the stage's GPU. */
enum status gpu_stage_capture(struct stage *stage, struct submission *submission,
                              struct ticket **ticket, struct error *error)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    int device = gpu->device->number;
    CUcontext before;
    enum status status = driver_visit(device, &before, error);
    if (status == STATUS_OK)
        status = issue_ticket(gpu, submission, ticket, error);
    driver_return(before);
    if (status == STATUS_DEVICE)
        error_prefix(error, "cannot use the options' stream on GPU %d: ", device);
    return status;
}

bool gpu_stage_hold(struct ticket *ticket)
{
    return tickets_hold(&ticket->now.device->tickets, ticket);
}

/* The event passes after a failure too, and only the progress thread can tell which it was. */
static enum status enqueue_wait(struct ticket *ticket, cudaStream_t stream, struct error *error)
{
    TRY(refuse_graph(stream, error));
    TRY_GPU(cudaStreamWaitEvent(stream, ticket->event, 0), error);
    if (ticket->now.is_certain)
        return STATUS_OK;
    TRY(flag_enqueue_wait(&ticket->flags->ended, ticket->use, stream, error));
    return GPU_CHECK(trap_unless_reached(&ticket->flags->succeeded, ticket->use, stream), error);
}

enum status gpu_stage_stream_wait(struct ticket *ticket, void *stream, struct error *error)
{
    struct gpu_device *device = ticket->now.device;
    CUcontext before;
    enum status status = driver_visit(device->number, &before, error);
    if (status == STATUS_OK)
        status = enqueue_wait(ticket, stream, error);
    driver_return(before);
    if (status == STATUS_DEVICE && device->is_aborted)
        status = STATUS_PENDING;
    tickets_return(&device->tickets, ticket);
    return status;
}
