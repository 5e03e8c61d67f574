#include "worker/apps/bert/cpu/product/product.h"

#include <cblas.h>
#include <stdlib.h>
#include <string.h>

#include "worker/apps/bert/cpu/memory.h"
#include "worker/apps/bert/cpu/product/tiles.h"

#ifdef __x86_64__
static bool has_avx512(void)
{
    return __builtin_cpu_supports("avx512f");
}

static bool has_avx2(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

const struct product_method product_methods[] = {
#ifdef __x86_64__
    {"AVX-512", has_avx512, &tile_kernel_avx512},
    {"AVX2", has_avx2, &tile_kernel_avx2},
#endif
    {"OpenBLAS", NULL, NULL},
};

const struct product_method *product_best_method(void)
{
    const struct product_method *method = product_methods;
    while (method->present && !method->present())
        method++;
    return method;
}

enum status multiplier_init(struct multiplier *multiplier, const struct product_method *method,
                            struct error *error)
{
    *multiplier = (struct multiplier){.kernel = method->kernel};
    if (!method->kernel)
        return STATUS_OK;
    multiplier->workspace = memory_allocate(tiles_workspace_count(method->kernel) * sizeof(float));
    return multiplier->workspace ? STATUS_OK : FAIL_MEMORY(error, "matrix products");
}

void multiplier_free(struct multiplier *multiplier)
{
    free(multiplier->workspace);
}

void product_run(const struct multiplier *multiplier, const struct product *product)
{
    if (multiplier->kernel)
        tiles_multiply(multiplier->kernel, multiplier->workspace, product);
    else
        product_run_with_openblas(product);
}

static enum CBLAS_TRANSPOSE layout_of(const struct operand *operand)
{
    return operand->transposed ? CblasTrans : CblasNoTrans;
}

void product_run_with_openblas(const struct product *product)
{
    const struct operand *a = &product->a, *b = &product->b;
    for (int row = 0; product->addend && product->addend != product->c && row < product->m; row++)
        memcpy(product->c + row * product->c_stride, product->addend + row * product->addend_stride,
               product->n * sizeof(float));
    cblas_sgemm(CblasRowMajor, layout_of(a), layout_of(b), product->m, product->n, product->k,
                product->factor, a->values, a->stride, b->values, b->stride,
                product->addend ? 1 : 0, product->c, product->c_stride);
}
