/* What the bench gives a collective. */
#pragma once

#include <gradsum.h>

/* The caller owns `data`. */
struct tensor {
    void *data;
    uint64_t count;
    gradsum_dtype dtype;
    void *stream; /* for data on a GPU, which is ready; else NULL */
    gradsum_wire wire;
};
