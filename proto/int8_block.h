/* The unit of the wire format int8. */
#pragma once

#include <stdint.h>

enum {
    BLOCK_COUNT = 64, /* elements; the kernels take this many at a time */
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
