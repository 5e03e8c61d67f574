/* The vector kernels, written once in the compiler's generic vectors. An instruction set's file
 * supplies the four conversions declared below. vector_wire.h adds the wire formats. */
#pragma once

#include <math.h>
#include <string.h>

#include "common/sum/kernels.h"

#define VECTOR_OF(type, bytes) type __attribute__((vector_size(bytes)))
#define ALWAYS_INLINE static inline __attribute__((always_inline))

typedef VECTOR_OF(float, VECTOR_BYTES) f32s;
typedef VECTOR_OF(double, VECTOR_BYTES) f64s;
typedef VECTOR_OF(int32_t, VECTOR_BYTES) i32s;
typedef VECTOR_OF(int64_t, VECTOR_BYTES) i64s;
typedef VECTOR_OF(uint8_t, VECTOR_BYTES) u8s;
typedef VECTOR_OF(uint32_t, VECTOR_BYTES) u32s;
typedef VECTOR_OF(uint64_t, VECTOR_BYTES) u64s;
typedef VECTOR_OF(uint16_t, VECTOR_BYTES / 2) halves;

/* A register of any element type. Casts between vectors keep the bits and cost nothing. */
typedef u32s vector;

static inline f32s f16_to_f32(halves values);
static inline halves f32_to_f16(f32s values); /* to nearest even */
static inline u32s widen(halves values);
static inline halves narrow(u32s values); /* of values that fit */

static inline vector choose(vector mask, vector if_set, vector if_clear)
{
    return (mask & if_set) | (~mask & if_clear);
}

/* ---- Between memory and registers ---- */

static inline vector load_whole(const char *from)
{
    vector values;
    memcpy(&values, from, sizeof values);
    return values;
}

static inline void store_whole(char *to, vector values)
{
    memcpy(to, &values, sizeof values);
}

static inline halves load_halves(const char *from)
{
    halves values;
    memcpy(&values, from, sizeof values);
    return values;
}

static inline void store_halves(char *to, halves values)
{
    memcpy(to, &values, sizeof values);
}

static inline vector load_f16(const char *from)
{
    return (vector)f16_to_f32(load_halves(from));
}

static inline void store_f16(char *to, vector values)
{
    store_halves(to, f32_to_f16((f32s)values));
}

static inline vector load_bf16(const char *from)
{
    return widen(load_halves(from)) << 16;
}

/* Rounds by hand, since the instructions for it flush subnormals. */
static inline vector round_to_upper_half(vector values)
{
    return values + 0x7fff + (values >> 16 & 1);
}

static inline void store_bf16(char *to, vector values)
{
    store_halves(to, narrow(round_to_upper_half(values) >> 16));
}

/* load_NAME_as_i64 and store_NAME_from_i64, for integer means. */
#define DEFINE_WIDENING(name, type)                                                  \
    typedef VECTOR_OF(type, VECTOR_BYTES / 8 * sizeof(type)) packed_##name;          \
    static inline vector load_##name##_as_i64(const char *from)                      \
    {                                                                                \
        packed_##name packed;                                                        \
        memcpy(&packed, from, sizeof packed);                                        \
        return (vector) __builtin_convertvector(packed, i64s);                       \
    }                                                                                \
    static inline void store_##name##_from_i64(char *to, vector values)              \
    {                                                                                \
        packed_##name packed = __builtin_convertvector((i64s)values, packed_##name); \
        memcpy(to, &packed, sizeof packed);                                          \
    }

DEFINE_WIDENING(i32, int32_t)
DEFINE_WIDENING(u8, uint8_t)

/* ---- Arithmetic ----
 *
 * Each element type gets add_, multiply_, min_ and max_ to combine two vectors, and finish_ and
 * divide_ to make the result. */

/* Of two equal values, min takes either's sign bit and max only a common one: that orders zeros. */
#define DEFINE_REAL(name, type)                                                            \
    static inline vector nans_##name(vector a)                                             \
    {                                                                                      \
        return (vector)((name##s)a != (name##s)a); /* NOLINT(misc-redundant-expression) */ \
    }                                                                                      \
    static inline vector add_##name(vector a, vector b)                                    \
    {                                                                                      \
        return (vector)((name##s)a + (name##s)b);                                          \
    }                                                                                      \
    static inline vector multiply_##name(vector a, vector b)                               \
    {                                                                                      \
        return (vector)((name##s)a * (name##s)b);                                          \
    }                                                                                      \
    static inline vector min_##name(vector a, vector b)                                    \
    {                                                                                      \
        vector least = choose((vector)((name##s)a < (name##s)b) | nans_##name(a), a, b);   \
        return least | ((vector)((name##s)a == (name##s)b) & a);                           \
    }                                                                                      \
    static inline vector max_##name(vector a, vector b)                                    \
    {                                                                                      \
        vector most = choose((vector)((name##s)a > (name##s)b) | nans_##name(a), a, b);    \
        return most & ((vector)((name##s)a != (name##s)b) | a);                            \
    }                                                                                      \
    static inline vector finish_##name(vector a, uint32_t divisor)                         \
    {                                                                                      \
        (void)divisor;                                                                     \
        name##s canonical;                                                                 \
        for (size_t i = 0; i < VECTOR_BYTES / sizeof(type); i++)                           \
            canonical[i] = NAN;                                                            \
        return choose(nans_##name(a), (vector)canonical, a);                               \
    }                                                                                      \
    static inline vector divide_##name(vector a, uint32_t divisor)                         \
    {                                                                                      \
        return finish_##name((vector)((name##s)a / (type)divisor), divisor);               \
    }

#define DEFINE_INTEGER(name, wrapping)                          \
    static inline vector add_##name(vector a, vector b)         \
    {                                                           \
        return (vector)((wrapping)a + (wrapping)b);             \
    }                                                           \
    static inline vector multiply_##name(vector a, vector b)    \
    {                                                           \
        return (vector)((wrapping)a * (wrapping)b);             \
    }                                                           \
    static inline vector min_##name(vector a, vector b)         \
    {                                                           \
        return choose((vector)((name##s)a < (name##s)b), a, b); \
    }                                                           \
    static inline vector max_##name(vector a, vector b)         \
    {                                                           \
        return choose((vector)((name##s)a > (name##s)b), a, b); \
    }

DEFINE_REAL(f32, float)
DEFINE_REAL(f64, double)
DEFINE_INTEGER(i32, u32s)
DEFINE_INTEGER(i64, u64s)
DEFINE_INTEGER(u8, u8s)

static inline vector and_bits(vector a, vector b)
{
    return a & b;
}

static inline vector or_bits(vector a, vector b)
{
    return a | b;
}

static inline vector xor_bits(vector a, vector b)
{
    return a ^ b;
}

static inline vector finish_integer(vector a, uint32_t divisor)
{
    (void)divisor;
    return a;
}

/* Rounds down: for a negative a, that is ~(~a / divisor). */
static inline vector divide_i64(vector a, uint32_t divisor)
{
    u64s negative = (u64s)((i64s)a < 0);
    return (vector)((((u64s)a ^ negative) / divisor) ^ negative);
}

/* ---- The loop ----
 *
 * It is inlined with constant steps, which leaves one loop without calls for each case. */

typedef vector load_step(const char *from);
typedef void store_step(char *to, vector values);
typedef vector combine_step(vector a, vector b);
typedef vector finish_step(vector a, uint32_t divisor);

enum {
    UNROLL = 4
};

/* Handles bytes `at` to `end` in steps of `width` vectors, each `stride` bytes in memory, and
 * returns where it stopped. A step reads all inputs before it writes, so the output may be one. */
ALWAYS_INLINE size_t sweep_by(int width, struct sum_task task, size_t at, size_t end, size_t stride,
                              load_step load, combine_step combine, finish_step finish,
                              store_step store)
{
    for (; at + width * stride <= end; at += width * stride) {
        vector results[UNROLL];
#pragma GCC unroll 4
        for (int v = 0; v < width; v++)
            results[v] = load((const char *)task.inputs[0] + at + v * stride);
        for (uint32_t i = 1; i < task.input_count; i++) {
            const char *input = (const char *)task.inputs[i] + at;
#pragma GCC unroll 4
            for (int v = 0; v < width; v++)
                results[v] = combine(results[v], load(input + v * stride));
        }
#pragma GCC unroll 4
        for (int v = 0; v < width; v++)
            store((char *)task.output + at + v * stride, finish(results[v], task.divisor));
    }
    return at;
}

ALWAYS_INLINE size_t sweep(const struct sum_task *task, size_t stride, load_step load,
                           combine_step combine, finish_step finish, store_step store)
{
    size_t end = task->count * dtype_size(task->dtype);
    size_t at = sweep_by(UNROLL, *task, 0, end, stride, load, combine, finish, store);
    at = sweep_by(1, *task, at, end, stride, load, combine, finish, store);
    return at / dtype_size(task->dtype);
}

/* A bf16 is the upper half of an f32, so a register of them splits into its even and its odd
 * elements, and joins again, with no shuffling. */
ALWAYS_INLINE size_t sweep_bf16(struct sum_task task, combine_step combine, finish_step finish)
{
    const uint32_t upper = 0xffff0000;
    size_t end = task.count * sizeof(uint16_t) / VECTOR_BYTES * VECTOR_BYTES;
    for (size_t at = 0; at < end; at += VECTOR_BYTES) {
        vector pairs = load_whole((const char *)task.inputs[0] + at);
        vector even = pairs << 16, odd = pairs & upper;
        for (uint32_t i = 1; i < task.input_count; i++) {
            pairs = load_whole((const char *)task.inputs[i] + at);
            even = combine(even, pairs << 16);
            odd = combine(odd, pairs & upper);
        }
        even = round_to_upper_half(finish(even, task.divisor));
        odd = round_to_upper_half(finish(odd, task.divisor));
        store_whole((char *)task.output + at, even >> 16 | (odd & upper));
    }
    return end / sizeof(uint16_t);
}

/* Every reduction but the mean, for which types differ more. */
ALWAYS_INLINE size_t reduce(const struct sum_task *task, size_t stride, load_step load,
                            combine_step add, combine_step multiply, combine_step min,
                            combine_step max, finish_step finish, store_step store)
{
    switch (task->reduction) {
    case REDUCE_MIN:
        return sweep(task, stride, load, min, finish, store);
    case REDUCE_MAX:
        return sweep(task, stride, load, max, finish, store);
    case REDUCE_PRODUCT:
        return sweep(task, stride, load, multiply, finish, store);
    default:
        return sweep(task, stride, load, add, finish, store);
    }
}

ALWAYS_INLINE size_t sum_vectors(const struct sum_task *task)
{
    const size_t whole = VECTOR_BYTES;
    bool mean = task->reduction == REDUCE_MEAN;
    if (task->reduction == REDUCE_AND)
        return sweep(task, whole, load_whole, and_bits, finish_integer, store_whole);
    if (task->reduction == REDUCE_OR)
        return sweep(task, whole, load_whole, or_bits, finish_integer, store_whole);
    if (task->reduction == REDUCE_XOR)
        return sweep(task, whole, load_whole, xor_bits, finish_integer, store_whole);

    switch (task->dtype) {
    case DTYPE_F32:
        return mean ? sweep(task, whole, load_whole, add_f32, divide_f32, store_whole)
                    : reduce(task, whole, load_whole, add_f32, multiply_f32, min_f32, max_f32,
                             finish_f32, store_whole);
    case DTYPE_F16:
        return mean ? sweep(task, whole / 2, load_f16, add_f32, divide_f32, store_f16)
                    : reduce(task, whole / 2, load_f16, add_f32, multiply_f32, min_f32, max_f32,
                             finish_f32, store_f16);
    case DTYPE_BF16:
        if (task->reduction == REDUCE_MIN)
            return sweep_bf16(*task, min_f32, finish_f32);
        if (task->reduction == REDUCE_MAX)
            return sweep_bf16(*task, max_f32, finish_f32);
        if (task->reduction == REDUCE_PRODUCT)
            return sweep_bf16(*task, multiply_f32, finish_f32);
        return mean ? sweep_bf16(*task, add_f32, divide_f32)
                    : sweep_bf16(*task, add_f32, finish_f32);
    case DTYPE_F64:
        return mean ? sweep(task, whole, load_whole, add_f64, divide_f64, store_whole)
                    : reduce(task, whole, load_whole, add_f64, multiply_f64, min_f64, max_f64,
                             finish_f64, store_whole);
    case DTYPE_I32:
        return mean ? sweep(task, whole / 2, load_i32_as_i64, add_i64, divide_i64,
                            store_i32_from_i64)
                    : reduce(task, whole, load_whole, add_i32, multiply_i32, min_i32, max_i32,
                             finish_integer, store_whole);
    case DTYPE_I64:
        /* A mean needs 128 bits, which only the scalar kernel has. */
        return mean ? 0
                    : reduce(task, whole, load_whole, add_i64, multiply_i64, min_i64, max_i64,
                             finish_integer, store_whole);
    case DTYPE_SPLIT_I64:
        return 0;
    default:
        return mean ? sweep(task, whole / 8, load_u8_as_i64, add_i64, divide_i64, store_u8_from_i64)
                    : reduce(task, whole, load_whole, add_u8, multiply_u8, min_u8, max_u8,
                             finish_integer, store_whole);
    }
}
