/* The kernels of WIRE_TOPK's codec, which every instruction set shares. Each element is rounded up
 * or down at random, without bias. A block that holds inf or NaN becomes all NaN. */
#pragma once

#include "proto/int4_block.h"
#include "proto/int8_block.h"

void int4_pack(struct int4_block *packed, const float values[BLOCK_COUNT], uint32_t draw);
void int4_unpack(float values[BLOCK_COUNT], const struct int4_block *packed);
