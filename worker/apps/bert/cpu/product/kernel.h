/* The tile kernel, written once for every x86 vector width. The file that includes it defines the
 * type `vector`, LANES, TILE_VECTORS, and the functions vector_splat(), vector_fma(),
 * vector_load() and vector_store(), of which the last two take a count of lanes. */
#pragma once

#include <immintrin.h>
#include <string.h>

#include "worker/apps/bert/cpu/product/tiles.h"

#define TILE_COLUMNS (TILE_VECTORS * LANES)
#define TERMS_PER_FETCH 2

/* Sums stay in registers only if every loop over them is unrolled. */
#define INLINED static inline __attribute__((always_inline))
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define UNROLLED(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

INLINED void fetch_a_line(struct lookahead *ahead)
{
    if (ahead->rows == 0)
        return;
    __builtin_prefetch(ahead->row + ahead->column, 0, 2);
    ahead->column += LINE_FLOATS;
    if (ahead->column >= ahead->width) {
        ahead->column = 0;
        ahead->row += --ahead->rows > 0 ? ahead->stride : 0;
    }
}

INLINED void fetch_output(const struct tile *tile, int vectors)
{
    for (int row = 0; row < tile->rows; row++) {
        const float *c = tile->c + row * tile->c_stride;
        for (int column = 0; column < vectors * LANES; column += LINE_FLOATS)
            __builtin_prefetch(c + column, 1);
    }
}

/* Where a tile's sums have got to. */
struct cursor {
    const float *a[TILE_ROWS];
    size_t at, step;
    const vector *panel;
};

INLINED void add_term(vector sums[TILE_ROWS][TILE_VECTORS], struct cursor *cursor, int vectors)
{
    UNROLLED (row, TILE_ROWS) {
        vector value = vector_splat(cursor->a[row][cursor->at]);
        UNROLLED (v, vectors)
            sums[row][v] = vector_fma(value, cursor->panel[v], sums[row][v]);
    }
    cursor->at += cursor->step;
    cursor->panel += TILE_VECTORS;
}

INLINED void store_row(const struct tile *tile, int row, const vector *sums, int columns,
                       int vectors)
{
    UNROLLED (v, vectors) {
        int lanes = v < vectors - 1 ? LANES : columns - v * LANES;
        vector addend = vector_splat(0);
        if (tile->addend)
            addend = vector_load(tile->addend + row * tile->addend_stride + v * LANES, lanes);
        vector_store(tile->c + row * tile->c_stride + v * LANES,
                     vector_fma(vector_splat(tile->factor), sums[v], addend), lanes);
    }
}

/* A tile short of rows computes its first one again in their place. */
INLINED void multiply_vectors(const struct tile *tile, int columns, int vectors)
{
    vector sums[TILE_ROWS][TILE_VECTORS] = {0};
    struct cursor cursor = {.step = tile->a_depth_step, .panel = (const vector *)tile->panel};
    UNROLLED (row, TILE_ROWS)
        cursor.a[row] = tile->a + (row < tile->rows ? row * tile->a_row_step : 0);
    fetch_output(tile, vectors);

    struct lookahead ahead = *tile->lookahead;
    for (int groups = tile->depth / TERMS_PER_FETCH; groups > 0; groups--) {
        fetch_a_line(&ahead);
        UNROLLED (k, TERMS_PER_FETCH)
            add_term(sums, &cursor, vectors);
    }
    for (int k = tile->depth % TERMS_PER_FETCH; k > 0; k--)
        add_term(sums, &cursor, vectors);
    *tile->lookahead = ahead;

    const struct tile kept = *tile; /* which no store can change */
    UNROLLED (row, TILE_ROWS)
        if (row < kept.rows)
            store_row(&kept, row, sums[row], columns, vectors);
}

static void multiply_tile(const struct tile *tile)
{
    if (tile->columns == TILE_COLUMNS) {
        multiply_vectors(tile, TILE_COLUMNS, TILE_VECTORS);
        return;
    }
    UNROLLED (last, TILE_VECTORS)
        if (last == (tile->columns - 1) / LANES)
            multiply_vectors(tile, tile->columns, last + 1);
}

static float *in_panels(float *panels, size_t depth, size_t k, size_t column)
{
    return panels + (column / TILE_COLUMNS * depth + k) * TILE_COLUMNS + column % TILE_COLUMNS;
}

static void transpose_four(float *to, const float *from, size_t stride)
{
    __m128 rows[4];
    UNROLLED (i, 4)
        rows[i] = _mm_loadu_ps(from + i * stride);
    _MM_TRANSPOSE4_PS(rows[0], rows[1], rows[2], rows[3]);
    UNROLLED (i, 4)
        _mm_store_ps(to + i * TILE_COLUMNS, rows[i]);
}

/* A square one cache line wide, so that each line is read or written whole while it is near. */
static void transpose_square(float *to, const float *from, size_t stride)
{
    for (int column = 0; column < LINE_FLOATS; column += 4)
        UNROLLED (i, LINE_FLOATS / 4)
            transpose_four(to + 4 * i * TILE_COLUMNS + column, from + column * stride + 4 * i,
                           stride);
}

static void pack_transposed(float *panels, struct operand b, int depth, int columns)
{
    int square_depth = depth - depth % LINE_FLOATS,
        square_columns = columns - columns % LINE_FLOATS;
    for (int column = 0; column < square_columns; column += LINE_FLOATS)
        for (int k = 0; k < square_depth; k += LINE_FLOATS)
            transpose_square(in_panels(panels, depth, k, column), b.values + column * b.stride + k,
                             b.stride);
    for (int column = 0; column < columns; column++)
        for (int k = column < square_columns ? square_depth : 0; k < depth; k++)
            *in_panels(panels, depth, k, column) = b.values[column * b.stride + k];
}

static void pack_as_stored(float *panels, struct operand b, int depth, int columns)
{
    for (int k = 0; k < depth; k++) {
        const float *row = b.values + k * b.stride;
        int column = 0;
        for (; column + TILE_COLUMNS <= columns; column += TILE_COLUMNS)
            UNROLLED (v, TILE_VECTORS)
                vector_store(in_panels(panels, depth, k, column) + v * LANES,
                             vector_load(row + column + v * LANES, LANES), LANES);
        if (column < columns)
            memcpy(in_panels(panels, depth, k, column), row + column,
                   (columns - column) * sizeof *row);
    }
}

static void pack_panels(float *panels, const struct operand *b, int depth, int columns)
{
    int rest = columns % TILE_COLUMNS;
    if (rest > 0)
        memset(in_panels(panels, depth, 0, columns - rest), 0, depth * sizeof(float[TILE_COLUMNS]));
    if (b->transposed)
        pack_transposed(panels, *b, depth, columns);
    else
        pack_as_stored(panels, *b, depth, columns);
}
