/* The GPU's memory, and copies to and from it. */
#include <string.h>

#include "worker/apps/bert/cuda/backend.h"

/* Kernels are loaded at their first use, and NCCL and staging allocate later. */
#define HEADROOM_BYTES (512 * MIB)

static uint64_t available_bytes(struct bert_backend *backend)
{
    struct cuda_backend *cuda = cuda_of(backend);
    size_t free_bytes = 0;
    size_t total = 0;
    cuda_note(cuda, cudaMemGetInfo(&free_bytes, &total), "asking for free memory");
    uint64_t share = min_u64(free_bytes, total / cuda->sharers);
    return share - min_u64(share / 8, HEADROOM_BYTES);
}

static void *allocate(struct bert_backend *backend, uint64_t bytes)
{
    void *memory = NULL;
    cudaError_t result = cudaMalloc(&memory, bytes);
    if (result == cudaErrorMemoryAllocation)
        cudaGetLastError(); /* or the next launch would report it */
    else
        cuda_note(cuda_of(backend), result, "allocating");
    return result == cudaSuccess ? memory : NULL;
}

static void release(struct bert_backend *backend, void *memory)
{
    struct cuda_backend *cuda = cuda_of(backend);
    cuda_note(cuda, cudaStreamSynchronize(cuda->stream), "earlier work");
    cuda_note(cuda, cudaFree(memory), "freeing memory");
}

static void zero(struct bert_backend *backend, void *memory, uint64_t bytes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    cuda_note(cuda, cudaMemsetAsync(memory, 0, bytes, cuda->stream), "clearing memory");
}

static void copy(struct bert_backend *backend, void *to, const void *from, uint64_t bytes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    cuda_note(cuda, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, cuda->stream),
              "copying within it");
}

/* Waits only when the host is a whole ring of slots ahead of the GPU. */
static void upload(struct bert_backend *backend, void *memory, const void *host, uint64_t bytes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    for (uint64_t done = 0; done < bytes; done += UPLOAD_SLOT_BYTES) {
        struct upload_slot *slot = &cuda->slots[cuda->next_slot++ % UPLOAD_SLOTS];
        uint64_t piece = min_u64(bytes - done, UPLOAD_SLOT_BYTES);
        if (!cuda_note(cuda, cudaEventSynchronize(slot->copied), "earlier work"))
            return;
        memcpy(slot->memory, (const char *)host + done, piece);
        cuda_note(cuda,
                  cudaMemcpyAsync((char *)memory + done, slot->memory, piece,
                                  cudaMemcpyHostToDevice, cuda->stream),
                  "copying to it");
        cuda_note(cuda, cudaEventRecord(slot->copied, cuda->stream), "recording an event");
    }
}

static enum status download(struct bert_backend *backend, void *host, const void *memory,
                            uint64_t bytes, struct error *error)
{
    struct cuda_backend *cuda = cuda_of(backend);
    cuda_note(cuda, cudaMemcpyAsync(host, memory, bytes, cudaMemcpyDeviceToHost, cuda->stream),
              "copying from it, or earlier work,");
    cuda_note(cuda, cudaStreamSynchronize(cuda->stream), "earlier work");
    return cuda->ops.check(backend, error);
}

void cuda_install_memory(struct cuda_backend *cuda)
{
    cuda->ops.available_bytes = available_bytes;
    cuda->ops.allocate = allocate;
    cuda->ops.release = release;
    cuda->ops.zero = zero;
    cuda->ops.copy = copy;
    cuda->ops.upload = upload;
    cuda->ops.download = download;
}
