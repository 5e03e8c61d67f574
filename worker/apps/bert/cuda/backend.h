/* The CUDA back end's state, for its own C and CUDA files. All its work goes to one stream. */
#pragma once

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "worker/apps/bert/model/ops/ops.h"

#define UPLOAD_SLOTS 4
#define UPLOAD_SLOT_BYTES (2 * MIB)
#define MATMUL_PLANS 256

/* Pinned memory on the way to the GPU. */
struct upload_slot {
    char *memory;
    cudaEvent_t copied;
};

/* cuBLASLt's choice for one shape of product. */
struct matmul_plan {
    int shape[4];
    cublasLtMatmulAlgo_t algorithm;
};

struct cuda_backend {
    struct bert_backend base;
    struct bert_ops ops;
    struct error failure; /* the first one */

    int multiprocessors;
    int sharers;                 /* ranks on this GPU */
    cudaStream_t stream;         /* base.stream, or while a graph is made, the next */
    cudaStream_t capture_stream; /* NULL until then */
    cudaEvent_t stamps[2];
    void *workspace; /* any operation may use all of it */
    uint64_t workspace_bytes;

    struct upload_slot slots[UPLOAD_SLOTS];
    unsigned next_slot;

    cublasLtHandle_t blas;
    struct matmul_plan plans[MATMUL_PLANS];
};

static inline struct cuda_backend *cuda_of(struct bert_backend *backend)
{
    return CONTAINER_OF(backend, struct cuda_backend, base);
}

/* Keeps the first failure, and says whether there has been none. */
bool cuda_note(struct cuda_backend *cuda, cudaError_t result, const char *doing);
PRINTF_LIKE(2) void cuda_fail(struct cuda_backend *cuda, const char *format, ...);

/* Each fills in its entries of the table, for the back end's precision. */
void cuda_install_memory(struct cuda_backend *cuda);
void cuda_install_graphs(struct cuda_backend *cuda);
void cuda_install_matmul(struct cuda_backend *cuda);
void cuda_install_rows(struct cuda_backend *cuda);
void cuda_install_columns(struct cuda_backend *cuda);
void cuda_install_norm(struct cuda_backend *cuda);
void cuda_install_cross_entropy(struct cuda_backend *cuda);
void cuda_install_update(struct cuda_backend *cuda);
void cuda_install_attention(struct cuda_backend *cuda);

#ifdef __cplusplus
}
#endif
