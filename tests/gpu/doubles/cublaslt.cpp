/* cuBLASLt's matrix product: column-major, strided batches, f32 sums, and the epilogues for
 * biases and GELU. */
#include <cublasLt.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>

#include "tests/gpu/doubles/device.h"

using namespace doubles;

struct cublasLtContext {
    int device;
};

namespace
{

struct Layout {
    cudaDataType type;
    uint64_t rows, columns;
    int64_t leading;
    int32_t batches;
    int64_t stride;
};

struct Description {
    cublasComputeType_t compute;
    cudaDataType scale_type;
    cublasOperation_t transpose_a, transpose_b;
    cublasLtEpilogue_t epilogue;
    void *bias;
    int32_t bias_type; /* -1 for the output's */
    void *auxiliary;   /* GELU's input, in the output's type */
    int64_t auxiliary_leading;
};

/* Also the content of an algorithm, which is good for what it was asked for and no less. */
struct Preference {
    uint64_t workspace;
    uint32_t alignments[4]; /* of A, B, C and D */

    /* These come from the description that the heuristic was given. */
    cublasLtEpilogue_t epilogue;
    uint32_t bias_alignment, auxiliary_alignment;
};

struct Matrix {
    Layout layout;
    const void *data;
};

struct Product {
    Description description;
    Matrix a, b, c, d;
    float alpha, beta;
};

/* Ours live inside NVIDIA's opaque structs, which callers may keep on their stacks. */
template <typename Ours, typename Opaque> Ours &inside(Opaque *opaque)
{
    static_assert(sizeof(Ours) <= sizeof(Opaque));
    return *reinterpret_cast<Ours *>(const_cast<std::remove_const_t<Opaque> *>(opaque));
}

template <typename T> cublasStatus_t assign(T &field, const void *value, size_t bytes)
{
    if (bytes != sizeof field)
        return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(&field, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

size_t size_of(cudaDataType type)
{
    return type == CUDA_R_32F ? 4 : 2;
}

float load(const void *data, cudaDataType type, size_t index)
{
    if (type == CUDA_R_16F)
        return __half2float(static_cast<const __half *>(data)[index]);
    if (type == CUDA_R_16BF)
        return __bfloat162float(static_cast<const __nv_bfloat16 *>(data)[index]);
    return static_cast<const float *>(data)[index];
}

void store(const void *data, cudaDataType type, size_t index, float value)
{
    void *target = const_cast<void *>(data);
    if (type == CUDA_R_16F)
        static_cast<__half *>(target)[index] = __float2half(value);
    else if (type == CUDA_R_16BF)
        static_cast<__nv_bfloat16 *>(target)[index] = __float2bfloat16(value);
    else
        static_cast<float *>(target)[index] = value;
}

size_t index_of(const Layout &layout, size_t batch, size_t row, size_t column)
{
    return batch * layout.stride + column * layout.leading + row;
}

/* One batch's matrix after `operation`, in dense columns. */
std::vector<float> unpack(const Matrix &matrix, cublasOperation_t operation, size_t batch)
{
    const Layout &layout = matrix.layout;
    std::vector<float> dense(layout.rows * layout.columns);
    for (size_t j = 0; j < layout.columns; j++)
        for (size_t i = 0; i < layout.rows; i++)
            dense[operation == CUBLAS_OP_N ? j * layout.rows + i : i * layout.columns + j] =
                load(matrix.data, layout.type, index_of(layout, batch, i, j));
    return dense;
}

cudaDataType bias_type(const Product &product)
{
    int32_t type = product.description.bias_type;
    return type < 0 ? product.d.layout.type : cudaDataType(type);
}

size_t inner_size(const Product &product)
{
    const Layout &a = product.a.layout;
    return product.description.transpose_a == CUBLAS_OP_N ? a.columns : a.rows;
}

/* Element i of the gradient is the sum of dense[i * step + l * inner_step] over l. */
void store_bias_gradient(const Product &product, const std::vector<float> &dense, size_t count,
                         size_t step, size_t inner_step)
{
    for (size_t i = 0; i < count; i++) {
        float sum = 0;
        for (size_t l = 0; l < inner_size(product); l++)
            sum += dense[i * step + l * inner_step];
        store(product.description.bias, bias_type(product), i, sum);
    }
}

bool has_gelu(const Description &description)
{
    return description.epilogue == CUBLASLT_EPILOGUE_GELU_AUX_BIAS ||
           description.epilogue == CUBLASLT_EPILOGUE_DGELU_BGRAD;
}

/* cuBLASLt's GELU is x (1 + this) / 2. */
double gelu_tanh(double x)
{
    return std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x));
}

float apply_epilogue(const Product &product, float value, size_t i, size_t j)
{
    const Description &description = product.description;
    cudaDataType type = product.d.layout.type;
    size_t index = j * description.auxiliary_leading + i;
    if (description.epilogue & CUBLASLT_EPILOGUE_BIAS)
        value += load(description.bias, bias_type(product), i);
    if (description.epilogue == CUBLASLT_EPILOGUE_GELU_AUX_BIAS) {
        store(description.auxiliary, type, index, value);
        return float(value * (1 + gelu_tanh(value)) / 2);
    }
    if (description.epilogue != CUBLASLT_EPILOGUE_DGELU_BGRAD)
        return value;
    double x = load(description.auxiliary, type, index), t = gelu_tanh(x);
    double inner_slope = std::sqrt(2 / M_PI) * (1 + 3 * 0.044715 * x * x);
    return float(value * (1 + t + x * (1 - t * t) * inner_slope) / 2);
}

void multiply(const Product &product, size_t batch)
{
    const Description &description = product.description;
    const Layout &c = product.c.layout, &d = product.d.layout;
    size_t m = d.rows, n = d.columns, k = inner_size(product);
    std::vector<float> a = unpack(product.a, description.transpose_a, batch);
    std::vector<float> b = unpack(product.b, description.transpose_b, batch);
    std::vector<float> row_sums(m);
    for (size_t j = 0; j < n; j++) {
        std::vector<float> sums(m);
        for (size_t l = 0; l < k; l++) {
            float factor = b[j * k + l];
            for (size_t i = 0; i < m; i++)
                sums[i] += a[l * m + i] * factor;
        }
        for (size_t i = 0; i < m; i++) {
            float value = product.alpha * sums[i];
            if (product.beta != 0)
                value += product.beta * load(product.c.data, c.type, index_of(c, batch, i, j));
            value = apply_epilogue(product, value, i, j);
            row_sums[i] += value;
            store(product.d.data, d.type, index_of(d, batch, i, j), value);
        }
    }
    if (description.epilogue == CUBLASLT_EPILOGUE_DGELU_BGRAD)
        for (size_t i = 0; i < m; i++)
            store(description.bias, bias_type(product), i, row_sums[i]);
    if (description.epilogue == CUBLASLT_EPILOGUE_BGRADA)
        store_bias_gradient(product, a, m, 1, m);
    if (description.epilogue == CUBLASLT_EPILOGUE_BGRADB)
        store_bias_gradient(product, b, n, k, 1);
}

bool shapes_agree(const Product &product)
{
    const Layout &a = product.a.layout, &b = product.b.layout;
    const Layout &c = product.c.layout, &d = product.d.layout;
    for (const Layout &layout : {a, b, c, d})
        if (layout.leading < int64_t(std::max<uint64_t>(layout.rows, 1)) ||
            layout.batches != d.batches)
            return false;
    bool plain_a = product.description.transpose_a == CUBLAS_OP_N;
    bool plain_b = product.description.transpose_b == CUBLAS_OP_N;
    return (plain_a ? a.rows : a.columns) == d.rows &&
           (plain_b ? b.columns : b.rows) == d.columns &&
           (plain_b ? b.rows : b.columns) == inner_size(product) && c.rows == d.rows &&
           c.columns == d.columns;
}

bool types_supported(const Product &product)
{
    const Description &description = product.description;
    cudaDataType input = product.a.layout.type, output = product.d.layout.type;
    bool compute_fits =
        description.compute == CUBLAS_COMPUTE_32F ||
        description.compute == CUBLAS_COMPUTE_32F_PEDANTIC ||
        (description.compute == CUBLAS_COMPUTE_32F_FAST_TF32 && input == CUDA_R_32F);
    bool input_fits = input == CUDA_R_32F || input == CUDA_R_16F ||
                      (input == CUDA_R_16BF && architecture() >= 80);
    return compute_fits && input_fits && description.scale_type == CUDA_R_32F &&
           product.b.layout.type == input && product.c.layout.type == output &&
           (output == input || output == CUDA_R_32F) && bias_type(product) == output;
}

cublasStatus_t check_gelu(const Product &product)
{
    const Layout &d = product.d.layout;
    int64_t leading = product.description.auxiliary_leading;
    if (d.batches != 1)
        misuse("cuBLASLt's GELU epilogues are not simulated for batches");
    if (leading % 8 != 0 || leading < int64_t(d.rows))
        return CUBLAS_STATUS_INVALID_VALUE;
    return setting("GPU_DOUBLE_NO_GELU", 0) ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t check(const Product &product)
{
    cublasLtEpilogue_t epilogue = product.description.epilogue;
    if (epilogue != CUBLASLT_EPILOGUE_DEFAULT && epilogue != CUBLASLT_EPILOGUE_BIAS &&
        epilogue != CUBLASLT_EPILOGUE_BGRADA && epilogue != CUBLASLT_EPILOGUE_BGRADB &&
        !has_gelu(product.description))
        misuse("cuBLASLt epilogue %d is not simulated", epilogue);
    if (!shapes_agree(product))
        return CUBLAS_STATUS_INVALID_VALUE;
    if (!types_supported(product))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    return has_gelu(product.description) ? check_gelu(product) : CUBLAS_STATUS_SUCCESS;
}

/* No kernel needs more than 16 bytes, whatever was promised. */
uint32_t alignment_of(const void *pointer)
{
    auto address = reinterpret_cast<uintptr_t>(pointer) | 16;
    return uint32_t(address & -address);
}

void check_memory(const Matrix &matrix, uint32_t alignment, const char *name)
{
    const Layout &layout = matrix.layout;
    if (layout.rows == 0 || layout.columns == 0)
        return;
    size_t last = index_of(layout, layout.batches - 1, layout.rows - 1, layout.columns - 1);
    require_reachable(matrix.data, (last + 1) * size_of(layout.type), name);
    if (alignment_of(matrix.data) < std::min(alignment, 16U))
        misuse("%s is not aligned as the heuristic was promised", name);
}

void check_memory(const Product &product, const Preference &promised)
{
    check_memory(product.a, promised.alignments[0], "cublasLtMatmul's A");
    check_memory(product.b, promised.alignments[1], "cublasLtMatmul's B");
    if (product.beta != 0)
        check_memory(product.c, promised.alignments[2], "cublasLtMatmul's C");
    check_memory(product.d, promised.alignments[3], "cublasLtMatmul's D");
    const Description &description = product.description;
    const Layout &d = product.d.layout;
    size_t count = description.epilogue == CUBLASLT_EPILOGUE_BGRADB ? d.columns : d.rows;
    if (description.epilogue != CUBLASLT_EPILOGUE_DEFAULT)
        check_memory({{bias_type(product), count, 1, 0, 1, 0}, description.bias},
                     promised.bias_alignment, "cublasLtMatmul's bias");
    if (has_gelu(description))
        check_memory({{d.type, d.rows, d.columns, description.auxiliary_leading, 1, 0},
                      description.auxiliary},
                     promised.auxiliary_alignment, "cublasLtMatmul's auxiliary matrix");
}

Product describe(cublasLtMatmulDesc_t description, cublasLtMatrixLayout_t a,
                 cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d)
{
    Product product{};
    product.description = inside<Description>(description);
    product.a.layout = inside<Layout>(a);
    product.b.layout = inside<Layout>(b);
    product.c.layout = inside<Layout>(c);
    product.d.layout = inside<Layout>(d);
    return product;
}

template <typename T> cublasStatus_t destroy(T *object)
{
    delete object;
    return CUBLAS_STATUS_SUCCESS;
}

} // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle)
{
    if (device_count() == 0)
        return CUBLAS_STATUS_NOT_INITIALIZED;
    *lightHandle = new cublasLtContext{current_device()};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle)
{
    return destroy(lightHandle);
}

const char *cublasLtGetStatusString(cublasStatus_t status)
{
    return status == CUBLAS_STATUS_NOT_SUPPORTED
               ? "the requested functionality is not supported"
               : "an unsupported value or parameter was passed to the function";
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t matLayout, size_t /*size*/,
                                                 cudaDataType type, uint64_t rows, uint64_t cols,
                                                 int64_t ld)
{
    inside<Layout>(matLayout) = {type, rows, cols, ld, 1, 0};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *matLayout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld)
{
    *matLayout = new cublasLtMatrixLayoutOpaque_t;
    return cublasLtMatrixLayoutInit(*matLayout, type, rows, cols, ld);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout)
{
    return destroy(matLayout);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t matLayout,
                                                cublasLtMatrixLayoutAttribute_t attr,
                                                const void *buf, size_t sizeInBytes)
{
    auto &layout = inside<Layout>(matLayout);
    if (attr == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)
        return assign(layout.batches, buf, sizeInBytes);
    if (attr == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)
        return assign(layout.stride, buf, sizeInBytes);
    misuse("cuBLASLt layout attribute %d is not simulated", attr);
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t matmulDesc, size_t /*size*/,
                                               cublasComputeType_t computeType,
                                               cudaDataType_t scaleType)
{
    inside<Description>(matmulDesc) = {
        computeType, scaleType, CUBLAS_OP_N, CUBLAS_OP_N, CUBLASLT_EPILOGUE_DEFAULT, nullptr, -1,
        nullptr,     0};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *matmulDesc,
                                        cublasComputeType_t computeType, cudaDataType_t scaleType)
{
    *matmulDesc = new cublasLtMatmulDescOpaque_t;
    return cublasLtMatmulDescInit(*matmulDesc, computeType, scaleType);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc)
{
    return destroy(matmulDesc);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t sizeInBytes)
{
    auto &description = inside<Description>(matmulDesc);
    switch (attr) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
        return assign(description.transpose_a, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_TRANSB:
        return assign(description.transpose_b, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE:
        return assign(description.epilogue, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
        return assign(description.bias, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE:
        return assign(description.bias_type, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER:
        return assign(description.auxiliary, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD:
        return assign(description.auxiliary_leading, buf, sizeInBytes);
    default:
        misuse("cuBLASLt matmul attribute %d is not simulated", attr);
    }
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t pref,
                                                     size_t /*size*/)
{
    inside<Preference>(pref) = {0, {256, 256, 256, 256}, CUBLASLT_EPILOGUE_DEFAULT, 1, 1};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *pref)
{
    *pref = new cublasLtMatmulPreferenceOpaque_t;
    return cublasLtMatmulPreferenceInit(*pref);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref)
{
    return destroy(pref);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void *buf, size_t sizeInBytes)
{
    auto &preference = inside<Preference>(pref);
    uint32_t schemes;
    if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
        return assign(preference.workspace, buf, sizeInBytes);
    if (attr == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
        return assign(schemes, buf, sizeInBytes);
    if (attr < CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES ||
        attr > CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES)
        misuse("cuBLASLt preference %d is not simulated", attr);
    return assign(preference.alignments[attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], buf,
                  sizeInBytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t /*lightHandle*/, cublasLtMatmulDesc_t operationDesc,
    cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc,
    cublasLtMatrixLayout_t Ddesc, cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int *returnAlgoCount)
{
    Call call;
    *returnAlgoCount = 0;
    if (requestedAlgoCount < 1)
        return CUBLAS_STATUS_INVALID_VALUE;
    cublasStatus_t status = check(describe(operationDesc, Adesc, Bdesc, Cdesc, Ddesc));
    if (status != CUBLAS_STATUS_SUCCESS)
        return status;
    cublasLtMatmulHeuristicResult_t &result = heuristicResultsArray[0] = {};
    Preference &needs = inside<Preference>(&result.algo) = inside<Preference>(preference);
    result.workspaceSize = needs.workspace = std::min<uint64_t>(needs.workspace, 4096);
    const auto &description = inside<Description>(operationDesc);
    needs.epilogue = description.epilogue;
    needs.bias_alignment = alignment_of(description.bias);
    needs.auxiliary_alignment = alignment_of(description.auxiliary);
    *returnAlgoCount = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void *alpha, const void *A, cublasLtMatrixLayout_t Adesc,
                              const void *B, cublasLtMatrixLayout_t Bdesc, const void *beta,
                              const void *C, cublasLtMatrixLayout_t Cdesc, void *D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspaceSizeInBytes, cudaStream_t stream)
{
    Call call;
    if (lightHandle->device != current_device() || stream_device(stream) != current_device())
        misuse("cublasLtMatmul's handle or stream belongs to another device");
    Product product = describe(computeDesc, Adesc, Bdesc, Cdesc, Ddesc);
    cublasStatus_t status = check(product);
    if (status != CUBLAS_STATUS_SUCCESS)
        return status;
    cublasLtEpilogue_t epilogue = product.description.epilogue;
    Preference needs =
        algo ? inside<Preference>(algo) : Preference{0, {1, 1, 1, 1}, epilogue, 1, 1};
    if (needs.epilogue != epilogue)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    if (workspaceSizeInBytes < needs.workspace || reinterpret_cast<uintptr_t>(workspace) % 256 != 0)
        return CUBLAS_STATUS_INVALID_VALUE;

    product.a.data = A;
    product.b.data = B;
    product.c.data = C;
    product.d.data = D;
    product.alpha = *static_cast<const float *>(alpha);
    product.beta = *static_cast<const float *>(beta);
    check_memory(product, needs);
    if (workspaceSizeInBytes > 0)
        require_reachable(workspace, workspaceSizeInBytes, "cublasLtMatmul's workspace");
    enqueue(stream, simple_work([=] {
                std::fill_n(static_cast<char *>(workspace), needs.workspace, char(0xff));
                for (int32_t batch = 0; batch < product.d.layout.batches; batch++)
                    multiply(product, batch);
            }));
    return CUBLAS_STATUS_SUCCESS;
}
