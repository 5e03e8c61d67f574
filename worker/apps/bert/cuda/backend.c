/* Opens and closes the CUDA back end. */
#include "worker/apps/bert/cuda/backend.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/module.h"
#include "worker/apps/bert/cuda/module.h"

void cuda_fail(struct cuda_backend *cuda, const char *format, ...)
{
    if (cuda->failure.status != STATUS_OK)
        return;
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    error_set(&cuda->failure, STATUS_DEVICE, "%s: %s", cuda->base.description, cause);
}

bool cuda_note(struct cuda_backend *cuda, cudaError_t result, const char *doing)
{
    if (result != cudaSuccess)
        cuda_fail(cuda, "%s failed: %s", doing, cudaGetErrorString(result));
    return cuda->failure.status == STATUS_OK;
}

static enum status cuda_check(struct bert_backend *backend, struct error *error)
{
    const struct error *failure = &cuda_of(backend)->failure;
    if (failure->status != STATUS_OK)
        *error = *failure;
    return failure->status;
}

static void cuda_stamp(struct bert_backend *backend, int which)
{
    struct cuda_backend *cuda = cuda_of(backend);
    cuda_note(cuda, cudaEventRecord(cuda->stamps[which], cuda->stream), "recording an event");
}

static double cuda_between_stamps(struct bert_backend *backend)
{
    struct cuda_backend *cuda = cuda_of(backend);
    float ms = 0;
    cuda_note(cuda, cudaEventSynchronize(cuda->stamps[1]), "earlier work");
    cuda_note(cuda, cudaEventElapsedTime(&ms, cuda->stamps[0], cuda->stamps[1]), "timing events");
    return ms / 1e3;
}

static void cuda_close(struct bert_backend *backend)
{
    struct cuda_backend *cuda = cuda_of(backend);
    if (cuda->stream) {
        cudaStreamSynchronize(cuda->stream);
        cudaStreamDestroy(cuda->stream);
    }
    if (cuda->capture_stream)
        cudaStreamDestroy(cuda->capture_stream);
    for (int i = 0; i < UPLOAD_SLOTS; i++) {
        if (cuda->slots[i].copied)
            cudaEventDestroy(cuda->slots[i].copied);
        if (cuda->slots[i].memory)
            cudaFreeHost(cuda->slots[i].memory);
    }
    for (size_t i = 0; i < COUNT_OF(cuda->stamps); i++) {
        if (cuda->stamps[i])
            cudaEventDestroy(cuda->stamps[i]);
    }
    if (cuda->blas)
        cublasLtDestroy(cuda->blas);
    cudaFree(cuda->workspace);
    free(cuda);
}

static enum status count_devices(int *count, struct error *error)
{
    cudaError_t result = cudaGetDeviceCount(count);
    if (result == cudaErrorInsufficientDriver)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "there is no NVIDIA driver, or it is older than CUDA %d needs",
                    CUDART_VERSION / 1000);
    if (result == cudaErrorNoDevice || (result == cudaSuccess && *count == 0))
        return FAIL(error, STATUS_UNSUPPORTED,
                    "the driver shows no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES");
    if (result != cudaSuccess)
        return FAIL(error, STATUS_DEVICE, "cannot list the GPUs: %s", cudaGetErrorString(result));
    return STATUS_OK;
}

static enum status describe(struct cuda_backend *cuda, int device, enum bert_precision precision,
                            struct error *error)
{
    struct cudaDeviceProp card;
    cudaError_t result = cudaGetDeviceProperties(&card, device);
    if (result != cudaSuccess)
        return FAIL(error, STATUS_DEVICE, "cannot query GPU %d: %s", device,
                    cudaGetErrorString(result));
    if (card.major < (CUDART_VERSION < 13000 ? 7 : 8) && card.major * 10 + card.minor != 75)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "GPU %d (%s) has compute capability %d.%d, but 7.5 is needed, or 7.0 in a "
                    "build with CUDA 12",
                    device, card.name, card.major, card.minor);
    bool has_bf16 = card.major >= 8;
    if (precision == BERT_PRECISION_BF16 && !has_bf16)
        return FAIL(error, STATUS_DEVICE, "GPU %d (%s) has no bf16; use fp16", device, card.name);
    if (precision == BERT_PRECISION_AUTO)
        precision = has_bf16 ? BERT_PRECISION_BF16 : BERT_PRECISION_FP16;

    cuda->base.device = BERT_DEVICE_CUDA;
    cuda->base.precision = precision;
    cuda->multiprocessors = card.multiProcessorCount;
    snprintf(cuda->base.description, sizeof cuda->base.description, "GPU %d (%s)", device,
             card.name);
    return STATUS_OK;
}

static void acquire(struct cuda_backend *cuda, int device)
{
    if (!cuda_note(cuda, cudaSetDevice(device), "selecting it"))
        return;
    cuda_note(cuda, cudaStreamCreateWithFlags(&cuda->stream, cudaStreamNonBlocking),
              "making a stream");
    /* NVIDIA advises 32 MiB for an H100. The least is one fp32 row of the largest vocabulary. */
    cuda->workspace_bytes =
        max_u64(cuda->multiprocessors * 256 * KIB, BERT_MAX_VOCAB_SIZE * sizeof(float));
    cuda_note(cuda, cudaMalloc(&cuda->workspace, cuda->workspace_bytes), "allocating a workspace");
    for (int i = 0; i < UPLOAD_SLOTS; i++) {
        struct upload_slot *slot = &cuda->slots[i];
        cuda_note(cuda, cudaMallocHost((void **)&slot->memory, UPLOAD_SLOT_BYTES),
                  "pinning memory");
        cuda_note(cuda, cudaEventCreateWithFlags(&slot->copied, cudaEventDisableTiming),
                  "making an event");
    }
    for (size_t i = 0; i < COUNT_OF(cuda->stamps); i++)
        cuda_note(cuda, cudaEventCreate(&cuda->stamps[i]), "making an event");
    cublasStatus_t status = cublasLtCreate(&cuda->blas);
    if (status != CUBLAS_STATUS_SUCCESS)
        cuda_fail(cuda, "starting cuBLASLt failed: %s", cublasLtGetStatusString(status));
    cuda->base.stream = cuda->stream;
}

static void install(struct cuda_backend *cuda)
{
    cuda->base.ops = &cuda->ops;
    cuda->ops.close = cuda_close;
    cuda->ops.check = cuda_check;
    cuda->ops.stamp = cuda_stamp;
    cuda->ops.between_stamps = cuda_between_stamps;
    cuda_install_memory(cuda);
    cuda_install_graphs(cuda);
    cuda_install_matmul(cuda);
    cuda_install_rows(cuda);
    cuda_install_columns(cuda);
    cuda_install_norm(cuda);
    cuda_install_cross_entropy(cuda);
    cuda_install_update(cuda);
    cuda_install_attention(cuda);
}

static enum status cuda_open(const struct bert_backend_options *options,
                             struct bert_backend **backend, struct error *error)
{
    int count = 0;
    TRY(count_devices(&count, error));
    int device = options->local_rank % count;
    struct cuda_backend *cuda = calloc(1, sizeof *cuda);
    if (!cuda)
        return FAIL_MEMORY(error, "the CUDA back end");
    enum status status = describe(cuda, device, options->precision, error);
    if (status != STATUS_OK) {
        free(cuda);
        return status;
    }
    cuda->sharers = (int)divide_up(options->local_size - device, count);
    acquire(cuda, device);
    install(cuda);
    status = cuda_check(&cuda->base, error);
    if (status == STATUS_OK)
        *backend = &cuda->base;
    else
        cuda_close(&cuda->base);
    return status;
}

static const struct bert_cuda_module module = {.open = cuda_open};
MODULE_EXPORT(module);
