#include "worker/apps/bench/pattern.h"

#include <math.h>
#include <string.h>

#include "proto/wire.h"

enum {
    PERIOD = 8191
};

static const struct {
    size_t size;
    uint64_t limit; /* every whole number up to this is exact */
} types[] = {
    [GRADSUM_F32] = {4, 1 << 24},    [GRADSUM_F16] = {2, 2048},      [GRADSUM_BF16] = {2, 256},
    [GRADSUM_F64] = {8, 1ULL << 53}, [GRADSUM_I32] = {4, INT32_MAX}, [GRADSUM_I64] = {8, INT64_MAX},
    [GRADSUM_U8] = {1, UINT8_MAX},
};

/* bf16 and fp16 carry the sum exactly too. */
static uint64_t limit_of(const struct tensor *tensor)
{
    return types[wire_dtype((enum wire_format)tensor->wire, (enum dtype)tensor->dtype)].limit;
}

union period {
    uint8_t u8[PERIOD];
    uint16_t u16[PERIOD];
    uint32_t u32[PERIOD];
    uint64_t u64[PERIOD];
    float f32[PERIOD];
    double f64[PERIOD];
};

size_t element_size(gradsum_dtype dtype)
{
    return types[dtype].size;
}

static uint64_t scramble(uint64_t bits)
{
    for (int i = 0; i < 2; i++)
        bits = (bits ^ bits >> 31) * 0x9e3779b97f4a7c15;
    return bits ^ bits >> 31;
}

/* Ranks divide the type's limit, and take turns at the remainder: there can be more ranks. */
static uint64_t value_of(uint64_t limit, int rank, int size, int64_t round, uint64_t index)
{
    uint64_t most = limit / size + ((rank + index) % size < limit % size);
    return scramble((((uint64_t)round * size + rank) * PERIOD) + index + 1) % (most + 1);
}

static void put(union period *period, gradsum_dtype dtype, uint64_t index, uint64_t value)
{
    union {
        float value;
        uint32_t bits;
    } single = {(float)value};

    switch (dtype) {
    case GRADSUM_F32:
        period->f32[index] = single.value;
        break;
    case GRADSUM_F16: /* whose exponent's bias is 112 less */
        period->u16[index] = value ? (uint16_t)((single.bits - (112U << 23)) >> 13) : 0;
        break;
    case GRADSUM_BF16:
        period->u16[index] = (uint16_t)(single.bits >> 16);
        break;
    case GRADSUM_F64:
        period->f64[index] = (double)value;
        break;
    case GRADSUM_I32:
        period->u32[index] = (uint32_t)value;
        break;
    case GRADSUM_I64:
        period->u64[index] = value;
        break;
    case GRADSUM_U8:
        period->u8[index] = (uint8_t)value;
        break;
    }
}

static void make_period(union period *period, const struct tensor *tensor,
                        struct pattern_source source, int size, int64_t round)
{
    for (uint64_t i = 0; i < min_u64(tensor->count, PERIOD); i++) {
        uint64_t sum = 0;
        for (int rank = source.first_rank; rank < source.first_rank + source.ranks; rank++)
            sum += value_of(limit_of(tensor), rank, size, round, (source.offset + i) % PERIOD);
        put(period, tensor->dtype, i, sum);
    }
}

void pattern_fill(const struct tensor *tensor, int rank, int size, int64_t round)
{
    union period period;
    make_period(&period, tensor, (struct pattern_source){rank, 1, 0}, size, round);
    size_t width = element_size(tensor->dtype);
    for (uint64_t at = 0; at < tensor->count; at += PERIOD)
        memcpy((char *)tensor->data + at * width, &period,
               min_u64(tensor->count - at, PERIOD) * width);
}

/* The ranks' elements are rounded, and then their sum. The ranks' largest add up to the limit at
 * most. */
static uint64_t check_roughly(const struct tensor *tensor, const float *expected, float error)
{
    const float *found = tensor->data;
    float tolerance = 2 * error * (float)limit_of(tensor);
    for (uint64_t at = 0; at < tensor->count; at += PERIOD) {
        for (uint64_t i = 0; i < min_u64(tensor->count - at, PERIOD); i++) {
            if (!(fabsf(found[at + i] - expected[i]) <= tolerance))
                return at + i;
        }
    }
    return tensor->count;
}

uint64_t pattern_check(const struct tensor *tensor, struct pattern_source source, int size,
                       int64_t round)
{
    union period period;
    make_period(&period, tensor, source, size, round);
    float error = wire_codec((enum wire_format)tensor->wire)->error;
    if (error > 0)
        return check_roughly(tensor, period.f32, error);
    const char *expected = (const char *)&period;
    size_t width = element_size(tensor->dtype);
    for (uint64_t at = 0; at < tensor->count; at += PERIOD) {
        const char *found = (const char *)tensor->data + at * width;
        if (memcmp(found, expected, min_u64(tensor->count - at, PERIOD) * width) == 0)
            continue;
        size_t byte = 0;
        while (found[byte] == expected[byte])
            byte++;
        return at + byte / width;
    }
    return tensor->count;
}
