/* Every entry of the operations table, with the shapes to try it on. */
#pragma once

#include "tests/model/cuda/bench.h"

#define SHAPE_SIZE 12

struct operation {
    const char *name;
    scenario *play;
    int shapes[6][SHAPE_SIZE];   /* ragged and small; the list ends at one that starts with 0 */
    int large_shape[SHAPE_SIZE]; /* enough to fill a real GPU */
};

/* A GPU's cuBLASLt may lack what this one needs. */
scenario play_fused_gelu;

extern const struct operation operations[];
extern const int operation_count;
