/* The kernels of WIRE_ONEBIT, which every instruction set shares.
 *
 * A block whose elements are all plus or minus one bf16 is kept exactly. Any other is rotated at
 * random, and keeps its signs and the scale at which its error is orthogonal to it. That error has
 * about 0.75 of the block's length, and is close to zero on average. A block that holds inf or NaN
 * becomes all NaN. */
#pragma once

#include "proto/int8_block.h"
#include "proto/onebit_block.h"

void onebit_pack(struct onebit_block *packed, const float values[BLOCK_COUNT], uint32_t draw);
void onebit_unpack(float values[BLOCK_COUNT], const struct onebit_block *packed);
