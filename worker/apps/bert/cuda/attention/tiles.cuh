/* Tensor-core products over tiles of 64 rows of a 64-wide head. Four warps own 16 rows each. */
#pragma once

#include "worker/apps/bert/cuda/attention/head.cuh"
#include "worker/apps/bert/cuda/attention/instructions.cuh"

constexpr int HEAD_SIZE = 64;
constexpr int TILE_ROWS = 64;
constexpr int WARP_ROWS = 16;
constexpr int TILE_THREADS = TILE_ROWS / WARP_ROWS * WARP;

/* In shared memory, in chunks of eight values. */
struct Tile {
    uint4 chunks[TILE_ROWS * 8];
};

/* Each row has its chunks in another order, so that eight rows' same chunk meet no bank twice. */
DEVICE int chunk_index(int row, int chunk)
{
    return row * 8 + (chunk ^ (row & 7));
}

/* A warp's rows as an operand. */
struct OwnRows {
    Operand parts[HEAD_SIZE / 16];
};

/* A warp's rows of sums. at[n][i] is in row own_row(i / 2), column column_of(n, i). */
template <int COLUMNS> struct Strip {
    float at[COLUMNS / 8][4];
};

DEVICE int first_own_row()
{
    return int(blockIdx.x) * TILE_ROWS;
}

/* The test of the type spares the compiler a kernel that the back end never launches. */
template <typename T> DEVICE bool block_is_idle(const Head &head)
{
    return !has_products<T> || first_own_row() >= head.length;
}

DEVICE int own_row(int half)
{
    return first_own_row() + warp_index() * WARP_ROWS + lane_index() / 4 + 8 * half;
}

DEVICE int column_of(int n, int i)
{
    return 8 * n + 2 * (lane_index() % 4) + i % 2;
}

/* Rows past `length` become zeros. */
template <typename T> DEVICE void start_tile(Tile &tile, View<const T> from, int first, int length)
{
    int chunk = int(threadIdx.x % 8);
    EACH (i, TILE_ROWS * 8 / TILE_THREADS) {
        int row = int(threadIdx.x / 8) + i * TILE_THREADS / 8;
        bool inside = first + row < length;
        start_copy(&tile.chunks[chunk_index(row, chunk)],
                   from.row(inside ? first + row : 0) + 8 * chunk, inside);
    }
}

template <typename T> DEVICE void start_own(Tile &tile, View<const T> from, const Head &head)
{
    start_tile(tile, from, first_own_row(), head.length);
}

/* A product wants two blocks that follow each other along its sum in neighbouring registers. */
enum Order {
    DOWN_FIRST,
    ACROSS_FIRST,
    DOWN_FIRST_TRANSPOSED,
};

/* The 16 x 16 values from `first_row`, a multiple of 16, and column 16 * part. */
template <Order ORDER> DEVICE Operand load_square(const Tile &tile, int first_row, int part)
{
    int block = lane_index() / 8;
    int down = ORDER == ACROSS_FIRST ? block / 2 : block % 2;
    int across = ORDER == ACROSS_FIRST ? block % 2 : block / 2;
    int chunk = chunk_index(8 * down + lane_index() % 8, 2 * part + across);
    return load_blocks<ORDER == DOWN_FIRST_TRANSPOSED>(tile.chunks + first_row * 8, chunk);
}

DEVICE OwnRows load_own(const Tile &tile)
{
    OwnRows own;
    EACH (part, HEAD_SIZE / 16)
        own.parts[part] = load_square<DOWN_FIRST>(tile, warp_index() * WARP_ROWS, part);
    return own;
}

/* Each own row's dot product with each of COUNT rows of the tile. */
template <typename T, int COUNT>
DEVICE Strip<COUNT> compare(const OwnRows &own, const Tile &tile, int first_row)
{
    Strip<COUNT> products = {};
    EACH (part, HEAD_SIZE / 16) {
        EACH (n, COUNT / 16) {
            Operand other = load_square<ACROSS_FIRST>(tile, first_row + 16 * n, part);
            EACH (half, 2)
                multiply_add<T>(products.at[2 * n + half], own.parts[part], other.blocks[2 * half],
                                other.blocks[2 * half + 1]);
        }
    }
    return products;
}

/* Adds COUNT rows of the tile, with these weights, to each own row. */
template <typename T, int COUNT>
DEVICE void mix(Strip<HEAD_SIZE> &sums, const Strip<COUNT> &weights, const Tile &tile,
                int first_row)
{
    EACH (n, COUNT / 16) {
        Operand rounded;
        EACH (block, 4) {
            const float *pair = &weights.at[2 * n + block / 2][2 * (block % 2)];
            rounded.blocks[block] = pack_pair<T>(pair[0], pair[1]);
        }
        EACH (part, HEAD_SIZE / 16) {
            Operand other = load_square<DOWN_FIRST_TRANSPOSED>(tile, first_row + 16 * n, part);
            EACH (half, 2)
                multiply_add<T>(sums.at[2 * part + half], rounded, other.blocks[2 * half],
                                other.blocks[2 * half + 1]);
        }
    }
}

/* Writes a warp's rows, each half times its factor. They pass through the warp's part of a tile
 * that nobody reads any more, so that the stores are whole rows. */
template <typename T>
DEVICE void store_own(View<T> to, int length, const Strip<HEAD_SIZE> &sums, float2 factors,
                      Tile &tile)
{
    int lane = lane_index();
    int first = warp_index() * WARP_ROWS;
    EACH (n, HEAD_SIZE / 8) {
        EACH (half, 2) {
            float factor = half ? factors.y : factors.x;
            uint4 *chunk = &tile.chunks[chunk_index(first + lane / 4 + 8 * half, n)];
            reinterpret_cast<uint32_t *>(chunk)[lane % 4] =
                pack_pair<T>(sums.at[n][2 * half] * factor, sums.at[n][2 * half + 1] * factor);
        }
    }
    __syncwarp();
    EACH (i, WARP_ROWS / 4) {
        int row = first + 4 * i + lane / 8;
        int in_sequence = first_own_row() + row;
        if (in_sequence < length)
            reinterpret_cast<uint4 *>(to.row(in_sequence))[lane % 8] =
                tile.chunks[chunk_index(row, lane % 8)];
    }
}

/* Calls use(stage, first row) for each tile of a sequence, while start(stage, first row) fills the
 * other of two stages. The caller has started the first tile, in stage 0. */
template <typename Start, typename Use> DEVICE void stream_tiles(int length, Start start, Use use)
{
    bool has_rows = first_own_row() + warp_index() * WARP_ROWS < length;
    for (int first = 0, stage = 0; first < length; first += TILE_ROWS, stage ^= 1) {
        finish_copies();
        if (first + TILE_ROWS < length)
            start(stage ^ 1, first + TILE_ROWS);
        if (has_rows)
            use(stage, first);
    }
    __syncthreads();
}
