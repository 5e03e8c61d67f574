/* The formats in which f32 elements may cross the wire. The values are those of gradsum.h: append
 * only. */
#pragma once

#include <stdint.h>

#include "proto/types.h"

enum wire_format {
    WIRE_EXACT, /* as the elements lie in memory, for any type */
    WIRE_BF16,
    WIRE_F16,
    WIRE_INT8,
    WIRE_COUNT,
};

enum {
    BLOCK_COUNT = 64, /* elements */
    BLOCK_ROWS = 4,
    BLOCK_COLUMNS = BLOCK_COUNT / BLOCK_ROWS,

    /* An element is its level times the block's scale, unless the level is one of the three. */
    LEVEL_MOST = 126,
    LEVEL_INFINITY = 127,
    LEVEL_MINUS_INFINITY = -127,
    LEVEL_NAN = -128,

    SCALE_HAS_SPECIALS = 0x8000, /* the scale's sign bit: some level is one of those three */
};

/* WIRE_INT8 is a row of these; the last is filled up with zeros. Element i is at [i % 16][i / 16],
 * so that shifts alone unpack it, in vectors of any width. */
struct __attribute__((packed)) int8_block {
    uint16_t scale; /* a bf16 */
    int8_t levels[BLOCK_COLUMNS][BLOCK_ROWS];
};

/* What `count` elements take. */
static inline uint64_t wire_bytes(enum wire_format wire, enum dtype dtype, uint64_t count)
{
    if (wire == WIRE_INT8)
        return (count + BLOCK_COUNT - 1) / BLOCK_COUNT * sizeof(struct int8_block);
    return count * (wire == WIRE_EXACT ? dtype_size(dtype) : sizeof(uint16_t));
}

/* How many elements `bytes` have room for. */
static inline uint64_t wire_capacity(enum wire_format wire, enum dtype dtype, uint64_t bytes)
{
    if (wire == WIRE_INT8)
        return bytes / sizeof(struct int8_block) * BLOCK_COUNT;
    return bytes / wire_bytes(wire, dtype, 1);
}

/* Only sums and means of f32 have a choice. */
static inline bool wire_suits(enum wire_format wire, enum dtype dtype, enum reduction reduction)
{
    return wire == WIRE_EXACT || (wire < WIRE_COUNT && dtype == DTYPE_F32 &&
                                  (reduction == REDUCE_SUM || reduction == REDUCE_MEAN));
}

static inline const char *wire_name(enum wire_format wire)
{
    static const char *const names[WIRE_COUNT] = {"exact", "bf16", "fp16", "int8"};
    return names[wire];
}
