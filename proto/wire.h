/* The formats in which f32 elements may cross the wire, as one table of codecs. Other code asks
 * the table about a format, and never which format it is. */
#pragma once

#include <math.h>
#include <stdint.h>

#include "proto/int4_block.h"
#include "proto/int8_block.h"
#include "proto/onebit_block.h"
#include "proto/types.h"

/* A format is a row of units, of which the last is filled up with zeros. */
struct wire_codec {
    uint32_t unit_count; /* elements that are encoded together */
    uint32_t unit_bytes;
    enum dtype dtype;  /* whose range the format has; a unit of one element is of this type */
    bool is_random;    /* rounding needs a seed */
    bool is_for_hosts; /* it has no kernels for GPUs */
    float error;       /* the most that rounding moves an element beyond what `dtype` would, as a
                          fraction of the largest in its unit */
};

/* ROW(format, name, unit_count, the codec's other fields). A row's name also names its kernels:
 * encode_NAME() and decode_NAME() in common/sum/scalar.c, and their vector forms in vector_wire.h.
 * Every format is summed by decoding it, adding in f32 and encoding the result.
 *
 * The last two carry the messages of common/sum/feedback, and their kernels are written once.
 *
 * WIRE_EXACT is the elements as they lie in memory, for any type. The order is that of gradsum.h:
 * append only. */
#define WIRE_CODECS(ROW)                                                                           \
    ROW(WIRE_EXACT, exact, 1, .unit_bytes = 4, .dtype = DTYPE_F32)                                 \
    ROW(WIRE_BF16, bf16, 1, .unit_bytes = 2, .dtype = DTYPE_BF16)                                  \
    ROW(WIRE_F16, fp16, 1, .unit_bytes = 2, .dtype = DTYPE_F16)                                    \
    ROW(WIRE_INT8, int8, BLOCK_COUNT, .unit_bytes = sizeof(struct int8_block), .dtype = DTYPE_F32, \
        .is_random = true, .error = 1.0F / 124)                                                    \
    ROW(WIRE_ONEBIT, onebit, BLOCK_COUNT, .unit_bytes = sizeof(struct onebit_block),               \
        .dtype = DTYPE_F32, .is_random = true, .is_for_hosts = true, .error = INFINITY)            \
    ROW(WIRE_TOPK, topk, BLOCK_COUNT, .unit_bytes = sizeof(struct int4_block), .dtype = DTYPE_F32, \
        .is_random = true, .is_for_hosts = true, .error = 1.0F / 6.9F)

enum wire_format {
#define ROW(format, ...) format,
    WIRE_CODECS(ROW)
#undef ROW
    WIRE_COUNT,
};

#define ROW(format, name, count, ...) \
    _Static_assert(BLOCK_COUNT % (count) == 0, "a block is whole units of " #name);
WIRE_CODECS(ROW)
#undef ROW

static inline const struct wire_codec *wire_codec(enum wire_format wire)
{
#define ROW(format, name, count, ...) {.unit_count = (count), __VA_ARGS__},
    static const struct wire_codec codecs[] = {WIRE_CODECS(ROW)};
#undef ROW
    return &codecs[wire];
}

/* Indexed by format, and ends with NULL. */
static inline const char *const *wire_names(void)
{
#define ROW(format, name, ...) #name,
    static const char *const names[] = {WIRE_CODECS(ROW) NULL};
#undef ROW
    return names;
}

static inline const char *wire_name(enum wire_format wire)
{
    return wire_names()[wire];
}

/* The type whose range elements of `dtype` have while they travel. */
static inline enum dtype wire_dtype(enum wire_format wire, enum dtype dtype)
{
    return wire == WIRE_EXACT ? dtype : wire_codec(wire)->dtype;
}

static inline uint64_t wire_unit_bytes(enum wire_format wire, enum dtype dtype)
{
    return wire == WIRE_EXACT ? dtype_size(dtype) : wire_codec(wire)->unit_bytes;
}

/* What `count` elements take. */
static inline uint64_t wire_bytes(enum wire_format wire, enum dtype dtype, uint64_t count)
{
    uint64_t unit_count = wire_codec(wire)->unit_count;
    return (count + unit_count - 1) / unit_count * wire_unit_bytes(wire, dtype);
}

/* How many elements `bytes` have room for. */
static inline uint64_t wire_capacity(enum wire_format wire, enum dtype dtype, uint64_t bytes)
{
    return bytes / wire_unit_bytes(wire, dtype) * wire_codec(wire)->unit_count;
}

/* Only sums and means of f32 have a choice. */
static inline bool wire_suits(enum wire_format wire, enum dtype dtype, enum reduction reduction)
{
    return wire == WIRE_EXACT || (wire < WIRE_COUNT && dtype == DTYPE_F32 &&
                                  (reduction == REDUCE_SUM || reduction == REDUCE_MEAN));
}
