/* Every way that this CPU can multiply matrices, against sums in double precision. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/util.h"
#include "tests/model/rig/trial.h"
#include "worker/apps/bert/cpu/product/product.h"
#include "worker/apps/bert/cpu/product/tiles.h"
#include "worker/apps/bert/model/random.h"

/* Between rows. It holds NaN, so reading it spoils a sum, and writing it shows. */
#define GAP 3

/* m, n and k on both sides of the edges of vectors, tiles, strips and blocks. */
static const int shapes[][3] = {
    {1, 1, 1},   {5, 7, 3},     {6, 64, 4},   {7, 65, 9},     {48, 16, 8},
    {49, 40, 5}, {101, 40, 70}, {13, 257, 6}, {8, 563, 1027}, {50, 9, BLOCK_DEPTH},
};

enum addend {
    ADD_NOTHING,
    ADD_ROW,
    ADD_TO_C,
    ADDEND_COUNT,
};

/* It ends with its last value, so that a sanitizer sees any access beyond. */
static size_t stored_count(int rows, int columns)
{
    return (size_t)rows * (columns + GAP) - GAP;
}

static float *random_matrix(uint64_t key, int rows, int columns)
{
    float *values = calloc(stored_count(rows, columns), sizeof *values);
    for (size_t i = 0; i < stored_count(rows, columns); i++) {
        bool in_gap = i % (columns + GAP) >= (size_t)columns;
        values[i] = in_gap ? NAN : (float)(random_unit(random_at(key, i)) - 0.5);
    }
    return values;
}

static struct operand random_operand(uint64_t key, int rows, int columns, bool transposed)
{
    int width = transposed ? rows : columns;
    return (struct operand){random_matrix(key, transposed ? columns : rows, width), width + GAP,
                            transposed};
}

/* The variant picks which operands are transposed, and the addend. */
static struct product random_product(const int *shape, int variant)
{
    int m = shape[0], n = shape[1], k = shape[2];
    struct product product = {
        .m = m,
        .n = n,
        .k = k,
        .a = random_operand(1, m, k, variant & 1),
        .b = random_operand(2, k, n, variant & 2),
        .factor = 0.3F,
        .c = random_matrix(3, m, n),
        .c_stride = n + GAP,
    };
    if (variant / 4 == ADD_TO_C) {
        product.addend = product.c;
        product.addend_stride = product.c_stride;
        return product;
    }
    product.addend = variant / 4 == ADD_ROW ? random_matrix(4, 1, n) : NULL;
    for (size_t i = 0; i < stored_count(m, n); i++)
        product.c[i] = NAN;
    return product;
}

static void free_product(const struct product *product)
{
    if (product->addend != product->c)
        free((void *)product->addend);
    free((void *)product->a.values);
    free((void *)product->b.values);
    free(product->c);
}

static struct product multiplied(const struct product_method *method, const int *shape, int variant)
{
    struct product product = random_product(shape, variant);
    struct multiplier multiplier;
    ASSERT_OK(multiplier_init(&multiplier, method, &error));
    product_run(&multiplier, &product);
    multiplier_free(&multiplier);
    return product;
}

static double element(const struct operand *operand, size_t row, size_t column)
{
    size_t stride = operand->stride;
    return operand->values[operand->transposed ? column * stride + row : row * stride + column];
}

static double exact_value(const struct product *product, size_t row, size_t column)
{
    double sum = 0;
    for (int k = 0; k < product->k; k++)
        sum += element(&product->a, row, k) * element(&product->b, k, column);
    const float *addend = product->addend;
    return product->factor * sum + (addend ? addend[row * product->addend_stride + column] : 0);
}

static void assert_right(const struct product_method *method, const int *shape, int variant)
{
    struct product before = random_product(shape, variant);
    struct product after = multiplied(method, shape, variant);
    for (size_t i = 0; i < stored_count(after.m, after.n); i++) {
        size_t row = i / after.c_stride, column = i % after.c_stride;
        double exact = column < (size_t)after.n ? exact_value(&before, row, column) : NAN;
        if (isnan(exact) ? !isnan(after.c[i]) : !(fabs(after.c[i] - exact) < 5e-6))
            fail_msg("%s, %d x %d x %d, variant %d: c[%zu, %zu] is %g, not %g", method->name,
                     after.m, after.n, after.k, variant, row, column, after.c[i], exact);
    }
    free_product(&before);
    free_product(&after);
}

static void assert_same_bits_as_the_best(const struct product_method *method, const int *shape,
                                         int variant)
{
    struct product best = multiplied(product_best_method(), shape, variant);
    struct product other = multiplied(method, shape, variant);
    assert_memory_equal(best.c, other.c, stored_count(best.m, best.n) * sizeof(float));
    free_product(&best);
    free_product(&other);
}

static void for_every_case(const struct product_method *method,
                           void (*check)(const struct product_method *, const int *, int))
{
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        for (int variant = 0; variant < 4 * ADDEND_COUNT; variant++)
            check(method, shapes[i], variant);
}

static void test_every_method_is_right_and_keeps_within_its_matrices(void **state)
{
    (void)state;
    const struct product_method *method = product_methods;
    for (; method->kernel; method++)
        if (method->present())
            for_every_case(method, assert_right);
    for_every_case(method, assert_right);
}

static void test_our_kernels_give_the_same_bits(void **state)
{
    (void)state;
    const struct product_method *method = product_best_method();
    if (!method->kernel || !method[1].kernel) {
        print_message("this CPU runs fewer than two of our kernels\n");
        skip();
    }
    while ((++method)->kernel)
        for_every_case(method, assert_same_bits_as_the_best);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_method_is_right_and_keeps_within_its_matrices),
        cmocka_unit_test(test_our_kernels_give_the_same_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
