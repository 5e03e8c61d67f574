/* The vector kernels for tasks with a wire format, a block of elements at a time. An instruction
 * set's file defines VECTOR_BYTES, includes this, supplies greatest() and vector.h's conversions,
 * and exports sum_any_vectors() under its own name. */
#pragma once

#include "common/sum/blocks.h"
#include "common/sum/int4.h"
#include "common/sum/onebit.h"
#include "common/sum/vector.h"

enum {
    LANES = VECTOR_BYTES / sizeof(float),
    BLOCK_VECTORS = BLOCK_COUNT / LANES,
    ROW_VECTORS = BLOCK_COLUMNS / LANES,
    BATCH_BLOCKS = 16,
    INFINITY_BITS = 0x7f800000,
};

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `v` is declared */
#define EACH_VECTOR(v) _Pragma("GCC unroll 16") for (size_t v = 0; v < BLOCK_VECTORS; v++)

static inline int32_t greatest(i32s values);

/* A codec has two kernels. decode_NAME() loads one block. encode_NAME() writes the sums of a task's
 * first `blocks` blocks, which it gets from sum_block(). Formats are constants wherever they are
 * passed, so each pair of kernels compiles to a loop of its own. */
ALWAYS_INLINE void sum_block(vector sums[BLOCK_VECTORS], const struct sum_task *task,
                             enum wire_format from, size_t block);

/* For a format that is an array of one of the element types. */
#define CAST_KERNELS(name, element_bytes, load, store)                                   \
    ALWAYS_INLINE void decode_##name(vector values[BLOCK_VECTORS], const char *from)     \
    {                                                                                    \
        EACH_VECTOR (v)                                                                  \
            values[v] = load(from + v * LANES * (element_bytes));                        \
    }                                                                                    \
    ALWAYS_INLINE void encode_##name(const struct sum_task *task, enum wire_format from, \
                                     size_t blocks)                                      \
    {                                                                                    \
        for (size_t block = 0; block < blocks; block++) {                                \
            vector sums[BLOCK_VECTORS];                                                  \
            sum_block(sums, task, from, block);                                          \
            char *output = (char *)task->output + block * BLOCK_COUNT * (element_bytes); \
            EACH_VECTOR (v)                                                              \
                store(output + v * LANES * (element_bytes), finish_f32(sums[v], 1));     \
        }                                                                                \
    }

CAST_KERNELS(exact, 4, load_whole, store_whole)
CAST_KERNELS(bf16, 2, load_bf16, store_bf16)
CAST_KERNELS(fp16, 2, load_f16, store_f16)

/* The slow path works on a copy, so that `values` can stay in registers. */
ALWAYS_INLINE void decode_int8(vector values[BLOCK_VECTORS], const char *from)
{
    const struct int8_block *block = (const struct int8_block *)from;
    if (block->scale & SCALE_HAS_SPECIALS) {
        float plain[BLOCK_COUNT];
        block_unpack(plain, block);
        EACH_VECTOR (v)
            values[v] = load_whole((const char *)&plain[v * LANES]);
        return;
    }
    float scale = block_scale_value(block->scale);
    EACH_VECTOR (v) {
        vector columns = load_whole((const char *)block->levels[v % ROW_VECTORS * LANES]);
        i32s levels = (i32s)(columns << (24 - 8 * (v / ROW_VECTORS))) >> 24;
        values[v] = (vector)(__builtin_convertvector(levels, f32s) * scale);
    }
}

/* As bits, which order magnitudes as integers do, with NaN above inf. */
ALWAYS_INLINE int32_t largest_magnitude(const vector values[BLOCK_VECTORS])
{
    vector most = values[0] & INT32_MAX;
    EACH_VECTOR (v)
        most = max_i32(most, values[v] & INT32_MAX);
    return greatest((i32s)most);
}

ALWAYS_INLINE vector round_randomly(f32s quotients, uint32_t first_draw)
{
    static const uint32_t lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vector noise = load_whole((const char *)lane_numbers) + first_draw;
    SCATTER_DRAW(noise);
    i32s fixed = __builtin_convertvector(quotients * (float)(1 << FRACTION_BITS), i32s);
    return (vector)((fixed + (i32s)noise) >> FRACTION_BITS);
}

ALWAYS_INLINE void pack_levels(struct int8_block *block, const vector values[BLOCK_VECTORS],
                               uint16_t scale, uint32_t draw)
{
    vector columns[ROW_VECTORS] = {0};
    EACH_VECTOR (v) {
        vector levels = round_randomly((f32s)values[v] / block_divisor(scale), draw + v * LANES);
        columns[v % ROW_VECTORS] |= (levels & 0xff) << 8 * (v / ROW_VECTORS);
    }
    block->scale = scale;
    memcpy(block->levels, columns, sizeof columns);
}

/* A block's steps each wait for the one before. Taking a batch through each step in turn lets the
 * CPU work on several blocks at once. */
ALWAYS_INLINE void pack_batch(const struct sum_task *task, enum wire_format from, size_t first,
                              size_t count)
{
    union {
        vector vectors[BLOCK_VECTORS];
        float values[BLOCK_COUNT];
    } batch[BATCH_BLOCKS];
    union {
        int32_t bits;
        float value;
    } largest[BATCH_BLOCKS];
    uint16_t scales[BATCH_BLOCKS];
    for (size_t i = 0; i < count; i++) {
        vector sums[BLOCK_VECTORS];
        sum_block(sums, task, from, first + i);
        EACH_VECTOR (v)
            batch[i].vectors[v] = sums[v];
    }
    for (size_t i = 0; i < count; i++)
        largest[i].bits = largest_magnitude(batch[i].vectors);
    for (size_t i = 0; i < count; i++)
        scales[i] = block_scale_for(largest[i].value);
    for (size_t i = 0; i < count; i++) {
        struct int8_block *block = (struct int8_block *)task->output + first + i;
        uint32_t draw = block_draw(task->seed, task->offset + (first + i) * BLOCK_COUNT);
        if (largest[i].bits >= INFINITY_BITS)
            block_pack(block, batch[i].values, draw);
        else
            pack_levels(block, batch[i].vectors, scales[i], draw);
    }
}

ALWAYS_INLINE void encode_int8(const struct sum_task *task, enum wire_format from, size_t blocks)
{
    for (size_t at = 0; at < blocks; at += BATCH_BLOCKS)
        pack_batch(task, from, at, blocks - at < BATCH_BLOCKS ? blocks - at : BATCH_BLOCKS);
}

/* For a format whose kernels every instruction set shares. */
#define SHARED_KERNELS(name, unit)                                                       \
    ALWAYS_INLINE void decode_##name(vector values[BLOCK_VECTORS], const char *from)     \
    {                                                                                    \
        float plain[BLOCK_COUNT];                                                        \
        unit##_unpack(plain, (const struct unit##_block *)from);                         \
        decode_exact(values, (const char *)plain);                                       \
    }                                                                                    \
    ALWAYS_INLINE void encode_##name(const struct sum_task *task, enum wire_format from, \
                                     size_t blocks)                                      \
    {                                                                                    \
        for (size_t block = 0; block < blocks; block++) {                                \
            union {                                                                      \
                vector vectors[BLOCK_VECTORS];                                           \
                float values[BLOCK_COUNT];                                               \
            } sums;                                                                      \
            sum_block(sums.vectors, task, from, block);                                  \
            unit##_pack((struct unit##_block *)task->output + block, sums.values,        \
                        block_draw(task->seed, task->offset + block * BLOCK_COUNT));     \
        }                                                                                \
    }

SHARED_KERNELS(onebit, onebit)
SHARED_KERNELS(topk, int4)

ALWAYS_INLINE void load_block(vector values[BLOCK_VECTORS], enum wire_format wire, const char *from)
{
#define ROW(format, name, ...) \
    if (wire == (format))      \
        decode_##name(values, from);
    WIRE_CODECS(ROW)
#undef ROW
}

ALWAYS_INLINE void sum_block(vector sums[BLOCK_VECTORS], const struct sum_task *task,
                             enum wire_format from, size_t block)
{
    size_t at = block * wire_bytes(from, DTYPE_F32, BLOCK_COUNT);
    load_block(sums, from, (const char *)task->inputs[0] + at);
    for (uint32_t i = 1; i < task->input_count; i++) {
        vector next[BLOCK_VECTORS];
        load_block(next, from, (const char *)task->inputs[i] + at);
        EACH_VECTOR (v)
            sums[v] = add_f32(sums[v], next[v]);
    }
    if (task->reduction == REDUCE_MEAN) {
        EACH_VECTOR (v)
            sums[v] = (vector)((f32s)sums[v] / (float)task->divisor);
    }
}

ALWAYS_INLINE size_t sweep_blocks(struct sum_task task, enum wire_format from, enum wire_format to)
{
    size_t blocks = task.count / BLOCK_COUNT;
#define ROW(format, name, ...) \
    if (to == (format))        \
        encode_##name(&task, from, blocks);
    WIRE_CODECS(ROW)
#undef ROW
    return blocks * BLOCK_COUNT;
}

/* One loop each for a member that sends, a member that receives and a server. */
ALWAYS_INLINE size_t sweep_wire(const struct sum_task *task, enum wire_format wire)
{
    if (task->input_wire == WIRE_EXACT)
        return sweep_blocks(*task, WIRE_EXACT, wire);
    return task->output_wire == WIRE_EXACT ? sweep_blocks(*task, wire, WIRE_EXACT)
                                           : sweep_blocks(*task, wire, wire);
}

ALWAYS_INLINE size_t sum_any_vectors(const struct sum_task *task)
{
    enum wire_format wire = sum_task_wire(task);
#define ROW(format, ...)                            \
    if ((format) != WIRE_EXACT && wire == (format)) \
        return sweep_wire(task, format);
    WIRE_CODECS(ROW)
#undef ROW
    return sum_vectors(task);
}
