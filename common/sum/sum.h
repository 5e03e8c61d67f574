/* The kernels that combine copies of a chunk. Every instruction set gives the same bits:
 *
 * - Inputs are combined in the order given, in one pass; f16 and bf16 in f32.
 * - A mean divides the sum once by `divisor`, and the result is rounded once, to nearest even.
 *   Integer means round down; their sums do not overflow.
 * - Integer sums wrap around. Subnormals are kept, whatever the thread's floating-point mode.
 * - Min and max keep NaN, and order -0 before +0. Every NaN result is the one canonical NaN.
 *
 * Integer means cost a division for each element; everything else runs at the speed of memory.
 * Buffers need no alignment. Any thread may call. */
#pragma once

#include <stdint.h>

#include "proto/types.h"

struct sum_task {
    void *output;              /* may be one of the inputs */
    const void *const *inputs; /* `input_count` arrays of `count` elements */
    uint32_t input_count;      /* at least 1 */
    size_t count;
    enum dtype dtype;
    enum reduction reduction;
    uint32_t divisor; /* for REDUCE_MEAN; at least 1 */
};

/* Runs the task with the best instruction set that this CPU has. */
void sum_run(const struct sum_task *task);

/* Copies `count` elements. The types are equal, or they are integer types and one is DTYPE_I64. */
void sum_convert(void *output, enum dtype output_type, const void *input, enum dtype input_type,
                 size_t count);
