/* Counter-based random numbers, for C and CUDA alike. A number is a pure function of a key and a
 * counter, so it does not depend on which rank draws it, or when:
 *
 *     uint64_t key = random_at(random_key(seed, RANDOM_MASKING), sample);
 *     double u = random_unit(random_at(key, position));
 *
 * Runs repeat only while these functions stay as they are. */
#pragma once

#include <stdint.h>

#include "common/base/portable.h"

/* Each use of a seed has a stream of its own. Append only. */
enum random_purpose {
    RANDOM_WEIGHTS,
    RANDOM_DROPOUT,
    RANDOM_ORDER,
    RANDOM_PAIRING,
    RANDOM_MASKING,
};

/* SplitMix64's output function. */
PORTABLE uint64_t random_mix64(uint64_t x)
{
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

/* 64 random bits, which also serve as the key of a further stream. */
PORTABLE uint64_t random_at(uint64_t key, uint64_t counter)
{
    return random_mix64(key + (counter + 1) * 0x9e3779b97f4a7c15U);
}

PORTABLE uint64_t random_key(uint64_t seed, enum random_purpose purpose)
{
    return random_at(random_mix64(seed), purpose);
}

/* In [0, 1). */
PORTABLE double random_unit(uint64_t bits)
{
    return (double)(bits >> 11) / 9007199254740992.0;
}

/* In [0, bound). The bias is under bound / 2^64. */
PORTABLE uint64_t random_below(uint64_t bits, uint64_t bound)
{
    return bits % bound;
}

/* As random_at(), in the 32-bit arithmetic that vector units and GPUs do fast. The constants are
 * those of Chris Wellons's lowbias32. */
PORTABLE uint32_t random_at32(uint32_t key, uint32_t counter)
{
    uint32_t x = key + counter * 0x9e3779b9U;
    x = (x ^ (x >> 16)) * 0x7feb352dU;
    x = (x ^ (x >> 15)) * 0x846ca68bU;
    return x ^ (x >> 16);
}
