/* Matrix products on cuBLASLt. It is column-major, so it is given the transposed problem, c^T = b^T
 * a^T, in which our b comes first. */
#include <string.h>

#include "worker/apps/bert/cuda/backend.h"

#define TRY_BLAS(call)                       \
    do {                                     \
        cublasStatus_t tried_ = (call);      \
        if (tried_ != CUBLAS_STATUS_SUCCESS) \
            return tried_;                   \
    } while (0)

/* Held by value, so that a step allocates nothing. */
struct problem {
    cublasLtMatmulDescOpaque_t description;
    cublasLtMatrixLayoutOpaque_t a, b, c;
};

static cudaDataType type_of(enum bert_precision precision)
{
    if (precision == BERT_PRECISION_FP32)
        return CUDA_R_32F;
    return precision == BERT_PRECISION_BF16 ? CUDA_R_16BF : CUDA_R_16F;
}

static cublasStatus_t lay_out(cublasLtMatrixLayout_t layout, cudaDataType type, int rows,
                              int columns, bool transposed)
{
    int width = transposed ? rows : columns;
    return cublasLtMatrixLayoutInit(layout, type, width, transposed ? columns : rows, width);
}

static cublasStatus_t set(struct problem *problem, cublasLtMatmulDescAttributes_t name,
                          int32_t value)
{
    return cublasLtMatmulDescSetAttribute(&problem->description, name, &value, sizeof value);
}

static cublasStatus_t point(struct problem *problem, cublasLtMatmulDescAttributes_t name,
                            const void *pointer)
{
    return cublasLtMatmulDescSetAttribute(&problem->description, name, &pointer, sizeof pointer);
}

/* An algorithm is chosen for these pointers' alignment and then serves others, but all have 16. */
static cublasStatus_t describe_epilogue(struct problem *problem, const struct matmul_op *op)
{
    static const cublasLtEpilogue_t kinds[] = {
        [EPILOGUE_NONE] = CUBLASLT_EPILOGUE_BIAS,
        [EPILOGUE_GELU] = CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
        [EPILOGUE_GELU_SLOPE] = CUBLASLT_EPILOGUE_DGELU_BGRAD,
    };
    const void *row = op->epilogue == EPILOGUE_GELU_SLOPE ? op->column_sums : op->bias;
    if (!row)
        return CUBLAS_STATUS_SUCCESS;
    TRY_BLAS(set(problem, CUBLASLT_MATMUL_DESC_EPILOGUE, kinds[op->epilogue]));
    TRY_BLAS(point(problem, CUBLASLT_MATMUL_DESC_BIAS_POINTER, row));
    if (op->epilogue == EPILOGUE_NONE)
        return CUBLAS_STATUS_SUCCESS;
    const int64_t width = op->n;
    TRY_BLAS(point(problem, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, op->gelu_input));
    return cublasLtMatmulDescSetAttribute(
        &problem->description, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, &width, sizeof width);
}

static cublasStatus_t describe(struct problem *problem, const struct matmul_op *op,
                               cudaDataType type)
{
    TRY_BLAS(cublasLtMatmulDescInit(&problem->description, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    TRY_BLAS(
        set(problem, CUBLASLT_MATMUL_DESC_TRANSA, op->transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N));
    TRY_BLAS(
        set(problem, CUBLASLT_MATMUL_DESC_TRANSB, op->transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N));
    TRY_BLAS(describe_epilogue(problem, op));
    TRY_BLAS(lay_out(&problem->a, type, op->m, op->k, op->transpose_a));
    TRY_BLAS(lay_out(&problem->b, type, op->k, op->n, op->transpose_b));
    return lay_out(&problem->c, op->c_is_fp32 ? CUDA_R_32F : type, op->m, op->n, false);
}

static cublasStatus_t prefer(cublasLtMatmulPreference_t preference, uint64_t workspace)
{
    static const struct {
        cublasLtMatmulPreferenceAttributes_t name;
        uint32_t value;
    } wishes[] = {
        /* Other ways to split a sum add in the output's precision, or with atomics. */
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 16},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 16},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 16},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 16},
    };
    TRY_BLAS(cublasLtMatmulPreferenceInit(preference));
    for (size_t i = 0; i < COUNT_OF(wishes); i++)
        TRY_BLAS(cublasLtMatmulPreferenceSetAttribute(preference, wishes[i].name, &wishes[i].value,
                                                      sizeof wishes[i].value));
    return cublasLtMatmulPreferenceSetAttribute(
        preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace, sizeof workspace);
}

/* The heuristic's first choice. Timing several would make the bits differ from run to run. */
static cublasStatus_t choose(struct cuda_backend *cuda, struct problem *problem,
                             cublasLtMatmulAlgo_t *algorithm)
{
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    TRY_BLAS(prefer(&preference, cuda->workspace_bytes));
    TRY_BLAS(cublasLtMatmulAlgoGetHeuristic(cuda->blas, &problem->description, &problem->b,
                                            &problem->a, &problem->c, &problem->c, &preference, 1,
                                            &best, &found));
    if (found == 0)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    *algorithm = best.algo;
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t multiply(struct cuda_backend *cuda, const struct matmul_op *op)
{
    struct problem problem;
    TRY_BLAS(describe(&problem, op, type_of(cuda->base.precision)));

    /* Each batch brings a new number of rows, but all its layers have the same shapes. */
    int flags = op->transpose_a | op->transpose_b << 1 | op->c_is_fp32 << 2 | (op->bias ? 8 : 0) |
                (int)op->epilogue << 4;
    const int shape[] = {op->m, op->n, op->k, flags};
    uint64_t hash = 0;
    for (size_t i = 0; i < COUNT_OF(shape); i++)
        hash = random_at(hash, shape[i]);
    struct matmul_plan *plan = &cuda->plans[hash % MATMUL_PLANS];
    if (memcmp(plan->shape, shape, sizeof shape) != 0) {
        TRY_BLAS(choose(cuda, &problem, &plan->algorithm));
        memcpy(plan->shape, shape, sizeof shape);
    }

    const float alpha = 1;
    const float beta = op->accumulate ? 1 : 0;
    return cublasLtMatmul(cuda->blas, &problem.description, &alpha, op->b, &problem.b, op->a,
                          &problem.a, &beta, op->c, &problem.c, op->c, &problem.c, &plan->algorithm,
                          cuda->workspace, cuda->workspace_bytes, cuda->stream);
}

static void matmul(struct bert_backend *backend, const struct matmul_op *op)
{
    cublasStatus_t status = multiply(cuda_of(backend), op);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED && op->epilogue != EPILOGUE_NONE)
        cuda_fail(cuda_of(backend),
                  "cuBLASLt cannot fuse GELU into a product of %d x %d by %d x %d "
                  "here; leave out --fused-gelu",
                  op->m, op->k, op->k, op->n);
    else if (status != CUBLAS_STATUS_SUCCESS)
        cuda_fail(cuda_of(backend), "multiplying %d x %d by %d x %d failed: %s", op->m, op->k,
                  op->k, op->n, cublasLtGetStatusString(status));
}

void cuda_install_matmul(struct cuda_backend *cuda)
{
    cuda->ops.matmul = matmul;
}
