/* The kernels that combine copies of a chunk. Every instruction set gives the same bits:
 *
 * - Inputs are combined in the order given; f16 and bf16 in f32.
 * - A mean divides the sum once by `divisor`, and the result is rounded once, to nearest even.
 *   Integer means round down; their sums do not overflow.
 * - Integer sums and products wrap around. Subnormals are kept, whatever the thread's
 * floating-point mode.
 * - Min and max keep NaN, and order -0 before +0. Every NaN result is the one canonical NaN.
 * - f32 may be read from a wire format and written to one. It is summed in f32 in between. Formats
 *   of blocks are rounded at random; the seed and an element's offset decide how.
 *
 * Integer means cost a division for each element; everything else runs at the speed of memory.
 * Buffers need no alignment. Any thread may call. */
#pragma once

#include <stdint.h>

#include "common/sum/scramble.h"
#include "proto/wire.h"

struct sum_task {
    void *output;              /* may be one of the inputs */
    const void *const *inputs; /* `input_count` arrays of `count` elements */
    uint32_t input_count;      /* at least 1 */
    size_t count;
    enum dtype dtype;
    enum reduction reduction;
    uint32_t divisor; /* for REDUCE_MEAN; at least 1 */

    /* If neither is WIRE_EXACT, they are equal. The output may be an input only if they are. */
    enum wire_format input_wire;
    enum wire_format output_wire;
    uint64_t seed;   /* these two are for an output that is rounded at random */
    uint64_t offset; /* of the first element within its tensor */
};

/* Whichever of the two is not exact, if one is. */
static inline enum wire_format sum_task_wire(const struct sum_task *task)
{
    return task->input_wire == WIRE_EXACT ? task->output_wire : task->input_wire;
}

/* Runs the task with the best instruction set that this CPU has. */
void sum_run(const struct sum_task *task);

/* Copies `count` elements. The types are equal, or they are integer types and one is DTYPE_I64. */
void sum_convert(void *output, enum dtype output_type, const void *input, enum dtype input_type,
                 size_t count);
