#include "worker/apps/bert/cpu/product/tiles.h"

#include <string.h>

/* Rows of a transposed a are copied this many at a time. Left in place, a tile's values would be a
 * whole stored row apart, and crowd into a few sets of the cache. */
#define STRIP_ROWS (8 * TILE_ROWS)

/* A part of b, and so of the sums for some columns of c. */
struct block {
    int first_column, columns;
    int first_depth, depth;
};

struct job {
    const struct product *product;
    const struct tile_kernel *kernel;
    float *panels, *strip;
    struct block block;
    struct lookahead next_block, next_strip;
};

static int smaller(int a, int b)
{
    return a < b ? a : b;
}

size_t tiles_workspace_count(const struct tile_kernel *kernel)
{
    return (size_t)BLOCK_DEPTH * (kernel->block_columns + STRIP_ROWS);
}

/* What is left from a row and a column on. */
static struct operand operand_from(struct operand operand, size_t row, size_t column)
{
    operand.values +=
        operand.transposed ? column * operand.stride + row : row * operand.stride + column;
    return operand;
}

static struct lookahead look_at(struct operand operand, int row, int column, int rows, int columns)
{
    if (rows <= 0 || columns <= 0)
        return (struct lookahead){0};
    return (struct lookahead){
        .row = operand_from(operand, row, column).values,
        .stride = operand.stride,
        .rows = operand.transposed ? columns : rows,
        .width = operand.transposed ? rows : columns,
    };
}

static struct block block_at(const struct job *job, int column, int depth)
{
    return (struct block){
        .first_column = column,
        .columns = smaller(job->product->n - column, job->kernel->block_columns),
        .first_depth = depth,
        .depth = smaller(job->product->k - depth, BLOCK_DEPTH),
    };
}

/* The one after the last has no columns. */
static struct block block_after(const struct job *job, const struct block *block)
{
    int depth = block->first_depth + block->depth;
    return depth < job->product->k ? block_at(job, block->first_column, depth)
                                   : block_at(job, block->first_column + block->columns, 0);
}

static void pack_block(const struct job *job)
{
    const struct block *block = &job->block;
    struct operand b = operand_from(job->product->b, block->first_depth, block->first_column);
    job->kernel->pack(job->panels, &b, block->depth, block->columns);
}

static struct operand pack_strip(const struct job *job, struct operand a, int rows)
{
    for (int k = 0; k < job->block.depth; k++) {
        if (rows == STRIP_ROWS)
            memcpy(job->strip + k * STRIP_ROWS, a.values + k * a.stride, sizeof(float[STRIP_ROWS]));
        else
            memcpy(job->strip + k * STRIP_ROWS, a.values + k * a.stride, rows * sizeof(float));
    }
    return (struct operand){job->strip, STRIP_ROWS, .transposed = true};
}

/* Up to TILE_ROWS rows of a, which starts at `row`, times the whole block. */
static void multiply_rows(struct job *job, struct operand a, int row, int rows)
{
    const struct product *product = job->product;
    const struct block *block = &job->block;
    const float *addend = block->first_depth == 0 ? product->addend : product->c;
    struct tile tile = {
        .rows = rows,
        .depth = block->depth,
        .a = a.values,
        .a_row_step = a.transposed ? 1 : a.stride,
        .a_depth_step = a.transposed ? a.stride : 1,
        .factor = product->factor,
        .c_stride = product->c_stride,
        .addend_stride = block->first_depth == 0 ? product->addend_stride : product->c_stride,
    };
    for (int done = 0; done < block->columns; done += tile.columns) {
        int column = block->first_column + done;
        tile.columns = smaller(block->columns - done, job->kernel->tile_columns);
        tile.panel = job->panels + done * block->depth;
        tile.c = product->c + row * tile.c_stride + column;
        tile.addend = addend ? addend + row * tile.addend_stride + column : NULL;
        tile.lookahead = job->next_strip.rows > 0 ? &job->next_strip : &job->next_block;
        job->kernel->multiply(&tile);
    }
}

static void multiply_strip(struct job *job, int first_row)
{
    const struct product *product = job->product;
    const struct block *block = &job->block;
    int rows = smaller(product->m - first_row, STRIP_ROWS);
    int end_row = first_row + rows;
    struct operand a = operand_from(product->a, first_row, block->first_depth);
    if (a.transposed)
        a = pack_strip(job, a, rows);
    job->next_strip = look_at(product->a, end_row, block->first_depth,
                              smaller(product->m - end_row, STRIP_ROWS), block->depth);
    for (int row = 0; row < rows; row += TILE_ROWS)
        multiply_rows(job, operand_from(a, row, 0), first_row + row,
                      smaller(rows - row, TILE_ROWS));
}

void tiles_multiply(const struct tile_kernel *kernel, float *workspace,
                    const struct product *product)
{
    struct job job = {
        .product = product,
        .kernel = kernel,
        .panels = workspace,
        .strip = workspace + BLOCK_DEPTH * kernel->block_columns,
    };
    for (struct block next = block_at(&job, 0, 0); next.columns > 0;) {
        job.block = next;
        next = block_after(&job, &next);
        job.next_block =
            look_at(product->b, next.first_depth, next.first_column, next.depth, next.columns);
        pack_block(&job);
        for (int row = 0; row < product->m; row += STRIP_ROWS)
            multiply_strip(&job, row);
    }
}
