/* The unit in which the messages of the wire format topk travel. */
#pragma once

#include <stdint.h>

/* An element is its level, from -7 to 7, times the scale. That of element i is in 4 bits of
 * levels[i / 32][i % 4], from bit i % 32 / 4 * 4 on. */
struct __attribute__((packed)) int4_block {
    uint16_t scale; /* a bf16 */
    uint32_t levels[2][4];
};
