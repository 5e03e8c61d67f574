/* The unit of the wire format onebit. */
#pragma once

#include <stdint.h>

/* WIRE_ONEBIT is a row of these. Each has 64 values of plus or minus the scale, which the inverse
 * of its rotation turns into the elements. See common/sum/onebit.h. */
struct __attribute__((packed)) onebit_block {
    uint16_t scale;    /* a bf16 */
    uint16_t rotation; /* 0 for none */
    uint16_t signs[4]; /* that of value i is bit i / 4 of signs[i % 4] */
};
