/* Mixes bits, for seeds and digests. */
#pragma once

#include <stdint.h>

#include "common/base/portable.h"

/* Every bit of the result depends on every bit given. It is SplitMix64's last step. */
PORTABLE uint64_t scramble(uint64_t bits)
{
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}
