/* Loops over one row. Sums keep a fixed number of partial sums, which lets the compiler use vectors
 * without reordering anything, so they have the same bits on every CPU. */
#include "worker/apps/bert/cpu/operations.h"
#include "worker/apps/bert/model/ops/scalar.h"

#define LANES 16

static inline float add_lanes(float *lanes)
{
    for (int half = LANES / 2; half > 0; half /= 2)
        for (int i = 0; i < half; i++)
            lanes[i] += lanes[i + half];
    return lanes[0];
}

VECTORISED float row_sum(const float *x, int count)
{
    float lanes[LANES] = {0};
    for (; count >= LANES; count -= LANES, x += LANES)
#pragma omp simd
        for (int i = 0; i < LANES; i++)
            lanes[i] += x[i];
    for (int i = 0; i < count; i++)
        lanes[i] += x[i];
    return add_lanes(lanes);
}

VECTORISED float row_dot(const float *x, const float *y, int count)
{
    float lanes[LANES] = {0};
    for (; count >= LANES; count -= LANES, x += LANES, y += LANES)
#pragma omp simd
        for (int i = 0; i < LANES; i++)
            lanes[i] += x[i] * y[i];
    for (int i = 0; i < count; i++)
        lanes[i] += x[i] * y[i];
    return add_lanes(lanes);
}

VECTORISED void row_add(float *sums, const float *x, int count)
{
    for (int i = 0; i < count; i++)
        sums[i] += x[i];
}

VECTORISED void row_scale(float *x, float factor, int count)
{
    for (int i = 0; i < count; i++)
        x[i] *= factor;
}

VECTORISED float row_max(const float *x, int count)
{
    float largest = -INFINITY;
#pragma omp simd reduction(max : largest)
    for (int i = 0; i < count; i++)
        largest = x[i] > largest ? x[i] : largest;
    return largest;
}

VECTORISED void row_exp(float *x, float shift, int count)
{
    for (int i = 0; i < count; i++)
        x[i] = scalar_exp(x[i] - shift);
}

VECTORISED void row_dropout(float *to, const float *from, const struct dropout *dropout, int token,
                            int head, int count)
{
    const struct dropout mask = *dropout;
    if (mask.threshold == 0) {
        memmove(to, from, count * sizeof *to);
        return;
    }
    uint32_t key = dropout_row_key(&mask, token, head);
    for (int i = 0; i < count; i++)
        to[i] = from[i] * dropout_factor(&mask, key, i);
}
