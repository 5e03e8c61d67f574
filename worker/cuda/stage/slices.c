#include "worker/cuda/stage/slices.h"

#include "worker/cuda/convert.h"
#include "worker/cuda/int8.h"

/* For a format that is an array of one of the element types. */
#define CAST_KERNELS(name, dtype)                                                        \
    static cudaError_t name##_encode(const struct coding *task, cudaStream_t stream)     \
    {                                                                                    \
        return convert(&(struct conversion){task->output, task->input, dtype, DTYPE_F32, \
                                            .count = task->count},                       \
                       stream);                                                          \
    }                                                                                    \
    static cudaError_t name##_decode(const struct coding *task, cudaStream_t stream)     \
    {                                                                                    \
        return convert(&(struct conversion){task->output, task->input, DTYPE_F32, dtype, \
                                            .count = task->count},                       \
                       stream);                                                          \
    }

CAST_KERNELS(exact, DTYPE_F32)
CAST_KERNELS(bf16, DTYPE_BF16)
CAST_KERNELS(fp16, DTYPE_F16)

/* Their rows say that they are for hosts, so no operation gets here with them. */
#define onebit_encode NULL
#define onebit_decode NULL
#define topk_encode NULL
#define topk_decode NULL

static const struct {
    cudaError_t (*encode)(const struct coding *task, cudaStream_t stream);
    cudaError_t (*decode)(const struct coding *task, cudaStream_t stream);
} kernels[] = {
#define ROW(format, name, ...) {name##_encode, name##_decode},
    WIRE_CODECS(ROW)
#undef ROW
};

enum status slices_load_kernels(cudaStream_t stream, struct error *error)
{
    TRY_GPU(convert_load(stream), error);
    return GPU_CHECK(int8_load(stream), error);
}

enum status slice_to_host(const struct gpu_stage *gpu, const struct step *step, const void *slice,
                          struct error *error)
{
    cudaStream_t stream = gpu->device->streams[STREAM_TO_HOST];
    if (step->slice_count == 0)
        return STATUS_OK;
    if (step->wire != WIRE_EXACT) {
        struct coding task = {gpu->coded_out, slice, step->slice_count, step->seed,
                              step->slice_offset};
        TRY_GPU(kernels[step->wire].encode(&task, stream), error);
        slice = gpu->coded_out;
    }
    return GPU_CHECK(cudaMemcpyAsync(gpu_stage_slice(gpu, gpu->host_slices, step), slice,
                                     wire_bytes(step->wire, step->carried, step->slice_count),
                                     cudaMemcpyDeviceToHost, stream),
                     error);
}

enum status slice_from_host(const struct gpu_stage *gpu, const struct step *step, void *slice,
                            struct error *error)
{
    cudaStream_t stream = gpu->device->streams[STREAM_TO_DEVICE];
    if (step->slice_count == 0)
        return STATUS_OK;
    TRY_GPU(cudaMemcpyAsync(step->wire == WIRE_EXACT ? slice : gpu->coded_in,
                            gpu_stage_result(gpu, step),
                            wire_bytes(step->wire, step->carried, step->slice_count),
                            cudaMemcpyHostToDevice, stream),
            error);
    struct coding task = {slice, gpu->coded_in, .count = step->slice_count};
    return step->wire == WIRE_EXACT ? STATUS_OK
                                    : GPU_CHECK(kernels[step->wire].decode(&task, stream), error);
}
