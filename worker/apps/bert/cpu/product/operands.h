/* What a matrix product in fp32 is asked to compute. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct operand {
    const float *values;
    size_t stride;   /* from one stored row to the next */
    bool transposed; /* stored the other way round */
};

/* c[m, n] = factor a[m, k] b[k, n] + addend. No size is zero. */
struct product {
    int m, n, k;
    struct operand a, b;
    float factor;
    float *c;
    size_t c_stride;
    const float *addend;  /* NULL, or c itself, or a matrix apart from it */
    size_t addend_stride; /* 0 adds the same row to each of c's */
};
