/* The reference: one element at a time, in plain C. */
#include <math.h>
#include <string.h>

#include "common/sum/blocks.h"
#include "common/sum/int4.h"
#include "common/sum/kernels.h"
#include "common/sum/onebit.h"

union element {
    uint8_t u8;
    uint16_t u16;
    uint32_t u32;
    int32_t i32;
    int64_t i64;
    float f32;
    double f64;
};

/* Each size has a copy of its own, so that it compiles to one move. */
static void copy_element(void *to, const void *from, enum dtype dtype)
{
    switch (dtype_size(dtype)) {
    case 1:
        memcpy(to, from, 1);
        break;
    case 2:
        memcpy(to, from, 2);
        break;
    case 4:
        memcpy(to, from, 4);
        break;
    default:
        memcpy(to, from, 8);
    }
}

static union element load(const void *array, enum dtype dtype, size_t index)
{
    union element element = {.i64 = 0};
    copy_element(&element, (const char *)array + index * dtype_size(dtype), dtype);
    return element;
}

static void store(void *array, enum dtype dtype, size_t index, union element element)
{
    copy_element((char *)array + index * dtype_size(dtype), &element, dtype);
}

/* ---- Floating point ---- */

/* Drops the low `bits`, rounding to nearest even. */
static uint32_t shift_rounding(uint32_t value, int bits)
{
    return (value + (1U << (bits - 1)) - 1 + (value >> bits & 1)) >> bits;
}

/* The exponent biases of f32 and f16 differ by 112. */
static float f16_to_float(uint16_t half)
{
    union element wide = {.u32 = (uint32_t)(half & 0x7fff) << 13};
    if ((half & 0x7c00) == 0x7c00)
        wide.u32 |= 0x7f800000;
    else
        wide.f32 *= 0x1p112F;
    return half & 0x8000 ? -wide.f32 : wide.f32;
}

static uint16_t f16_from_float(float value)
{
    union element magnitude = {.f32 = fabsf(value)};
    uint32_t sign = signbit(value) ? 0x8000 : 0;
    if (isnan(value))
        return 0x7e00;
    if (magnitude.f32 >= 0x1p16F)
        return (uint16_t)(sign | 0x7c00);
    if (magnitude.f32 < 0x1p-14F)
        return (uint16_t)(sign | (uint32_t)rintf(magnitude.f32 * 0x1p24F));
    return (uint16_t)(sign | shift_rounding(magnitude.u32 - (112U << 23), 13));
}

static double to_real(union element element, enum dtype dtype)
{
    switch (dtype) {
    case DTYPE_F16:
        return f16_to_float(element.u16);
    case DTYPE_BF16:
        return (union element){.u32 = (uint32_t)element.u16 << 16}.f32;
    case DTYPE_F32:
        return element.f32;
    default:
        return element.f64;
    }
}

static union element from_real(double value, enum dtype dtype)
{
    if (isnan(value))
        value = NAN;
    union element single = {.f32 = (float)value};
    switch (dtype) {
    case DTYPE_F16:
        return (union element){.u16 = f16_from_float(single.f32)};
    case DTYPE_BF16:
        return (union element){.u16 = (uint16_t)shift_rounding(single.u32, 16)};
    case DTYPE_F32:
        return single;
    default:
        return (union element){.f64 = value};
    }
}

static bool comes_before(double a, double b)
{
    return a < b || (a == b && signbit(a) && !signbit(b));
}

static double combine_reals(double a, double b, enum reduction reduction)
{
    switch (reduction) {
    case REDUCE_MIN:
        return isnan(a) || comes_before(a, b) ? a : b;
    case REDUCE_MAX:
        return isnan(a) || comes_before(b, a) ? a : b;
    case REDUCE_PRODUCT:
        return a * b;
    default:
        return a + b;
    }
}

/* A double has over twice the digits of a float, so one operation on floats gives the same result
 * whether it is done in f32, or in f64 and then rounded. */
static double in_working_precision(double value, enum dtype dtype)
{
    return dtype == DTYPE_F64 ? value : (float)value;
}

static union element reduce_reals(const struct sum_task *task, size_t index)
{
    enum dtype dtype = task->dtype;
    double result = to_real(load(task->inputs[0], dtype, index), dtype);
    for (uint32_t i = 1; i < task->input_count; i++) {
        double next = to_real(load(task->inputs[i], dtype, index), dtype);
        result = in_working_precision(combine_reals(result, next, task->reduction), dtype);
    }
    if (task->reduction == REDUCE_MEAN)
        result /= in_working_precision(task->divisor, dtype);
    return from_real(result, dtype);
}

/* ---- Integers ---- */

static int64_t to_integer(union element element, enum dtype dtype)
{
    return dtype == DTYPE_U8 ? element.u8 : dtype == DTYPE_I32 ? element.i32 : element.i64;
}

static union element from_integer(int64_t value, enum dtype dtype)
{
    switch (dtype) {
    case DTYPE_U8:
        return (union element){.u8 = (uint8_t)value};
    case DTYPE_I32:
        return (union element){.u32 = (uint32_t)value};
    default:
        return (union element){.i64 = value};
    }
}

static __int128 load_integer(const void *array, enum dtype dtype, size_t index)
{
    if (dtype != DTYPE_SPLIT_I64)
        return to_integer(load(array, dtype, index), dtype);
    __int128 high = load(array, DTYPE_I64, 2 * index + 1).i64;
    return load(array, DTYPE_I64, 2 * index).i64 + high * ((int64_t)1 << 32);
}

static void store_integer(void *array, enum dtype dtype, size_t index, __int128 value)
{
    if (dtype != DTYPE_SPLIT_I64) {
        store(array, dtype, index, from_integer((int64_t)value, dtype));
        return;
    }
    store(array, DTYPE_I64, 2 * index, (union element){.i64 = (uint32_t)value});
    store(array, DTYPE_I64, 2 * index + 1, (union element){.i64 = (int64_t)(value >> 32)});
}

static __int128 combine_integers(__int128 a, __int128 b, enum reduction reduction)
{
    switch (reduction) {
    case REDUCE_MIN:
        return a < b ? a : b;
    case REDUCE_MAX:
        return a > b ? a : b;
    case REDUCE_AND:
        return a & b;
    case REDUCE_OR:
        return a | b;
    case REDUCE_XOR:
        return a ^ b;
    case REDUCE_PRODUCT:
        return (int64_t)((uint64_t)a * (uint64_t)b);
    default:
        return a + b;
    }
}

static __int128 reduce_integers(const struct sum_task *task, size_t index)
{
    enum dtype dtype = task->dtype;
    __int128 result = load_integer(task->inputs[0], dtype, index);
    for (uint32_t i = 1; i < task->input_count; i++) {
        __int128 next = load_integer(task->inputs[i], dtype, index);
        result = combine_integers(result, next, task->reduction);
    }
    if (task->reduction == REDUCE_MEAN)
        result = result / task->divisor - (result % task->divisor < 0);
    return result;
}

/* ---- Wire formats ---- */

void block_pack(struct int8_block *block, const float values[BLOCK_COUNT], uint32_t draw)
{
    float largest = 0;
    bool has_specials = false;
    for (int i = 0; i < BLOCK_COUNT; i++) {
        if (!isfinite(values[i]))
            has_specials = true;
        else if (fabsf(values[i]) > largest)
            largest = fabsf(values[i]);
    }
    uint16_t scale = block_scale_for(largest);
    block->scale = scale | (has_specials ? SCALE_HAS_SPECIALS : 0);
    for (uint32_t i = 0; i < BLOCK_COUNT; i++)
        block->levels[i % BLOCK_COLUMNS][i / BLOCK_COLUMNS] =
            block_level(values[i], scale, draw + i);
}

void block_unpack(float values[BLOCK_COUNT], const struct int8_block *block)
{
    for (int i = 0; i < BLOCK_COUNT; i++)
        values[i] = block_value(block->levels[i % BLOCK_COLUMNS][i / BLOCK_COLUMNS], block->scale);
}

/* A codec's two kernels each handle one block, of which `count` elements are real. */
typedef void decoder(float values[BLOCK_COUNT], const void *block, size_t count);
typedef void encoder(void *block, const float values[BLOCK_COUNT], size_t count, uint32_t draw);

/* For a format that is an array of one of the element types. */
#define CAST_KERNELS(name, dtype)                                                         \
    static void decode_##name(float values[BLOCK_COUNT], const void *block, size_t count) \
    {                                                                                     \
        for (size_t i = 0; i < count; i++)                                                \
            values[i] = (float)to_real(load(block, dtype, i), dtype);                     \
    }                                                                                     \
    static void encode_##name(void *block, const float values[BLOCK_COUNT], size_t count, \
                              uint32_t draw)                                              \
    {                                                                                     \
        (void)draw;                                                                       \
        for (size_t i = 0; i < count; i++)                                                \
            store(block, dtype, i, from_real(values[i], dtype));                          \
    }

CAST_KERNELS(exact, DTYPE_F32)
CAST_KERNELS(bf16, DTYPE_BF16)
CAST_KERNELS(fp16, DTYPE_F16)

/* For a format of whole blocks. */
#define BLOCK_KERNELS(name, pack, unpack)                                                 \
    static void decode_##name(float values[BLOCK_COUNT], const void *block, size_t count) \
    {                                                                                     \
        (void)count;                                                                      \
        unpack(values, block);                                                            \
    }                                                                                     \
    static void encode_##name(void *block, const float values[BLOCK_COUNT], size_t count, \
                              uint32_t draw)                                              \
    {                                                                                     \
        (void)count;                                                                      \
        pack(block, values, draw);                                                        \
    }

BLOCK_KERNELS(int8, block_pack, block_unpack)
BLOCK_KERNELS(onebit, onebit_pack, onebit_unpack)
BLOCK_KERNELS(topk, int4_pack, int4_unpack)

static const struct {
    decoder *decode;
    encoder *encode;
} kernels[] = {
#define ROW(format, name, ...) {decode_##name, encode_##name},
    WIRE_CODECS(ROW)
#undef ROW
};

static void reduce_block(const struct sum_task *task, size_t at)
{
    size_t count = task->count - at < BLOCK_COUNT ? task->count - at : BLOCK_COUNT;
    enum wire_format from = task->input_wire, to = task->output_wire;
    float sums[BLOCK_COUNT] = {0}, next[BLOCK_COUNT];
    for (uint32_t input = 0; input < task->input_count; input++) {
        const char *block = task->inputs[input];
        kernels[from].decode(next, block + wire_bytes(from, DTYPE_F32, at), count);
        for (size_t i = 0; i < count; i++)
            sums[i] = input == 0 ? next[i] : sums[i] + next[i];
    }
    for (size_t i = 0; task->reduction == REDUCE_MEAN && i < count; i++)
        sums[i] /= (float)task->divisor;
    kernels[to].encode((char *)task->output + wire_bytes(to, DTYPE_F32, at), sums, count,
                       block_draw(task->seed, task->offset + at));
}

void sum_scalar(const struct sum_task *task, size_t first)
{
    if (sum_task_wire(task) != WIRE_EXACT) {
        for (size_t at = first; at < task->count; at += BLOCK_COUNT)
            reduce_block(task, at);
        return;
    }
    bool integers = dtype_is_integer(task->dtype);
    for (size_t i = first; i < task->count; i++) {
        if (integers)
            store_integer(task->output, task->dtype, i, reduce_integers(task, i));
        else
            store(task->output, task->dtype, i, reduce_reals(task, i));
    }
}

static void convert(void *output, enum dtype to, const void *input, enum dtype from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        store_integer(output, to, i, load_integer(input, from, i));
}

/* Flattened, so that each pair of types gets a loop without branches. */
__attribute__((flatten)) void sum_convert(void *output, enum dtype output_type, const void *input,
                                          enum dtype input_type, size_t count)
{
    if (count == 0)
        return;
    if (output_type == input_type)
        memmove(output, input, count * dtype_size(input_type));
    else if (input_type == DTYPE_I32)
        convert(output, DTYPE_I64, input, DTYPE_I32, count);
    else if (input_type == DTYPE_U8)
        convert(output, DTYPE_I64, input, DTYPE_U8, count);
    else if (input_type == DTYPE_SPLIT_I64)
        convert(output, DTYPE_I64, input, DTYPE_SPLIT_I64, count);
    else if (output_type == DTYPE_SPLIT_I64)
        convert(output, DTYPE_SPLIT_I64, input, DTYPE_I64, count);
    else if (output_type == DTYPE_I32)
        convert(output, DTYPE_I32, input, DTYPE_I64, count);
    else
        convert(output, DTYPE_U8, input, DTYPE_I64, count);
}
