#include "worker/cuda/buffers/buffers.h"

#include "common/base/module.h"
#include "worker/cuda/gpu.h"

static enum status buffers_open(int local_rank, void **stream, struct error *error)
{
    int count;
    TRY(gpu_count(&count, error));
    TRY_GPU(cudaSetDevice(local_rank % count), error);
    cudaStream_t created;
    TRY_GPU(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking), error);
    *stream = created;
    return STATUS_OK;
}

static void buffers_close(void *stream)
{
    cudaStreamDestroy(stream);
}

static enum status buffers_allocate(size_t bytes, void **buffer, struct error *error)
{
    return GPU_CHECK(cudaMalloc(buffer, bytes), error);
}

static void buffers_free(void *buffer)
{
    cudaFree(buffer);
}

static enum status buffers_copy(void *to, const void *from, size_t bytes, void *stream,
                                struct error *error)
{
    return GPU_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), error);
}

static enum status buffers_synchronize(void *stream, struct error *error)
{
    return GPU_CHECK(cudaStreamSynchronize(stream), error);
}

static const struct buffers_module table = {
    buffers_open, buffers_close, buffers_allocate, buffers_free, buffers_copy, buffers_synchronize,
};
MODULE_EXPORT(table);
