/* Element types and reductions. The values cross the wire and are those of gradsum.h: append only.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum dtype {
    DTYPE_F32,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_F64,
    DTYPE_I32,
    DTYPE_I64,
    DTYPE_U8,

    /* Not for callers. Two int64_t, worth the first plus 2^32 times the second: an i64 with room
     * for a sum, which NCCL can add as two of its own. */
    DTYPE_SPLIT_I64,
    DTYPE_COUNT,
    DTYPE_PUBLIC_COUNT = DTYPE_SPLIT_I64,
};

enum reduction {
    REDUCE_SUM,
    REDUCE_MEAN,
    REDUCE_MIN,
    REDUCE_MAX,
    REDUCE_AND, /* these three of bits, on integers */
    REDUCE_OR,
    REDUCE_XOR,
    REDUCE_PRODUCT,
    REDUCE_COUNT,
};

static inline size_t dtype_size(enum dtype dtype)
{
    static const size_t sizes[DTYPE_COUNT] = {4, 2, 2, 8, 4, 8, 1, 16};
    return sizes[dtype];
}

static inline const char *dtype_name(enum dtype dtype)
{
    static const char *const names[DTYPE_COUNT] = {"f32", "f16", "bf16", "f64",
                                                   "i32", "i64", "u8",   "split i64"};
    return names[dtype];
}

static inline bool dtype_is_integer(enum dtype dtype)
{
    return dtype == DTYPE_I32 || dtype == DTYPE_I64 || dtype == DTYPE_U8 ||
           dtype == DTYPE_SPLIT_I64;
}

static inline const char *reduction_name(enum reduction reduction)
{
    static const char *const names[REDUCE_COUNT] = {"sum", "mean", "min", "max",
                                                    "and", "or",   "xor", "product"};
    return names[reduction];
}

static inline bool reduction_is_bitwise(enum reduction reduction)
{
    return reduction >= REDUCE_AND && reduction <= REDUCE_XOR;
}

static inline bool reduction_suits(enum reduction reduction, enum dtype dtype)
{
    return reduction < REDUCE_COUNT &&
           (!reduction_is_bitwise(reduction) || dtype_is_integer(dtype));
}
