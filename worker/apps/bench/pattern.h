/* Test data whose sum is known: random whole numbers, different for each rank and round, and small
 * enough to add up exactly in any order. They repeat with a prime period, so filling and checking
 * run at the speed of memory and a misplaced chunk still shows. Tensors here are in host memory. */
#pragma once

#include <stddef.h>

#include "worker/apps/bench/comm.h"

size_t element_size(gradsum_dtype dtype);

void pattern_fill(const struct tensor *tensor, int rank, int size, int64_t round);

/* The sum over some ranks of their data, from an element on. */
struct pattern_source {
    int first_rank, ranks;
    uint64_t offset;
};

/* Returns the index of the first element that is not the source's, or the count. Sent as int8, an
 * element may be off by what two roundings can add. */
uint64_t pattern_check(const struct tensor *tensor, struct pattern_source source, int size,
                       int64_t round);
