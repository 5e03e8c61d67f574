/* Our own matrix product: tiles.c cuts it into tiles, and a kernel sums each tile in registers.
 *
 * A block of b is copied into panels, each as wide as a tile, and stays in the second-level cache
 * while the rows of a pass over it. Kernels read a one value at a time, so it needs no such copy.
 * Every element is summed in the order of k, BLOCK_DEPTH terms at a time, with fused multiply-adds,
 * so its bits depend neither on the kernel nor on the other rows and columns. */
#pragma once

#include "worker/apps/bert/cpu/product/operands.h"

#define TILE_ROWS 6
#define BLOCK_DEPTH 512
#define LINE_FLOATS 16 /* in a cache line */

/* Memory that will be read soon, and that kernels fetch a line at a time while they work. */
struct lookahead {
    const float *row; /* the first that is not yet all fetched */
    size_t stride;
    int rows, width, column;
};

/* c = factor a panel + addend */
struct tile {
    int rows, columns, depth;
    const float *a;
    size_t a_row_step, a_depth_step;
    const float *panel; /* `depth` rows of the kernel's whole width, aligned */
    float factor;
    float *c;
    size_t c_stride;
    const float *addend;
    size_t addend_stride;
    struct lookahead *lookahead;
};

struct tile_kernel {
    int tile_columns;
    int block_columns; /* a multiple of that */
    void (*multiply)(const struct tile *tile);
    /* Copies b[depth, columns] into panels, and fills up the last with zeros. */
    void (*pack)(float *panels, const struct operand *b, int depth, int columns);
};

extern const struct tile_kernel tile_kernel_avx2, tile_kernel_avx512;

size_t tiles_workspace_count(const struct tile_kernel *kernel);
void tiles_multiply(const struct tile_kernel *kernel, float *workspace,
                    const struct product *product);
