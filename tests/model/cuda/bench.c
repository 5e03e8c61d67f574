#include "tests/model/cuda/bench.h"

#include <stdlib.h>
#include <string.h>

/* Not a multiple of 32, so buffers have only the alignment that the table promises. */
#define GUARD_BYTES 1040

/* NaN in every type, so that a stray read shows too. */
#define POISON 0xff

static size_t element_size(const struct bench *bench, enum buffer_kind kind)
{
    static const size_t sizes[] = {[BUFFER_FLOATS] = 4, [BUFFER_DOUBLES] = 8, [BUFFER_OPAQUE] = 1};
    return kind == BUFFER_MATRIX ? backend_element_size(bench->backend) : sizes[kind];
}

/* The layout of a 16-bit type. */
struct format {
    int fraction_bits, bias;
};

static struct format format_of(const struct bench *bench)
{
    bool bf16 = bench->backend->precision == BERT_PRECISION_BF16;
    return bf16 ? (struct format){7, 127} : (struct format){10, 15};
}

/* Of zero, or a normal number that the type holds exactly. */
static uint16_t encode(float value, struct format format)
{
    int exponent;
    int fraction = (int)ldexpf(2 * frexpf(fabsf(value), &exponent) - 1, format.fraction_bits);
    int size = value == 0 ? 0 : (exponent - 1 + format.bias) << format.fraction_bits | fraction;
    return (uint16_t)((value < 0 ? 0x8000 : 0) | size);
}

/* Infinities become NaN. */
static float decode(uint16_t bits, struct format format)
{
    int one = 1 << format.fraction_bits;
    int exponent = (bits & 0x7fff) / one;
    if (exponent > 2 * format.bias)
        return NAN;
    float size = ldexpf((float)(bits % one + (exponent ? one : 0)),
                        (exponent ? exponent : 1) - format.bias - format.fraction_bits);
    return bits & 0x8000 ? -size : size;
}

static void *allocate(size_t bytes)
{
    void *memory = malloc(bytes);
    if (!memory)
        abort();
    return memory;
}

void *bench_copy(struct bench *bench, const char *name, enum buffer_kind kind, const void *host,
                 uint64_t count)
{
    uint64_t bytes = count * element_size(bench, kind);
    uint64_t total = bytes + 2 * GUARD_BYTES;
    char *image = memset(allocate(total), POISON, total);
    if (host)
        memcpy(image + GUARD_BYTES, host, bytes);
    char *allocation = bench->ops->allocate(bench->backend, total);
    assert_non_null(allocation);
    bench->ops->upload(bench->backend, allocation, image, total);
    free(image);
    assert_true(bench->buffer_count < BENCH_BUFFERS);
    bench->buffers[bench->buffer_count++] = (struct buffer){name, kind, count, allocation};
    return allocation + GUARD_BYTES;
}

static void *random_buffer(struct bench *bench, const char *name, enum buffer_kind kind,
                           uint64_t count, float spread)
{
    if (spread == UNSET)
        return bench_copy(bench, name, kind, NULL, count);
    uint64_t key = random_at(0, bench->buffer_count);
    void *values = allocate(count * sizeof(float));
    for (uint64_t i = 0; i < count; i++) {
        float value = spread * ((float)random_below(random_at(key, i), 257) - 128) / 128;
        if (element_size(bench, kind) == sizeof(float))
            ((float *)values)[i] = value;
        else
            ((uint16_t *)values)[i] = encode(value, format_of(bench));
    }
    void *buffer = bench_copy(bench, name, kind, values, count);
    free(values);
    return buffer;
}

void *bench_matrix(struct bench *bench, const char *name, uint64_t count, float spread)
{
    return random_buffer(bench, name, BUFFER_MATRIX, count, spread);
}

float *bench_floats(struct bench *bench, const char *name, uint64_t count, float spread)
{
    return random_buffer(bench, name, BUFFER_FLOATS, count, spread);
}

struct dropout bench_dropout(struct bench *bench, int tokens, double rate)
{
    uint32_t *keys = allocate(tokens * sizeof *keys);
    for (int token = 0; token < tokens; token++)
        keys[token] = (uint32_t)random_at(1, token);
    struct dropout dropout = {
        .token_keys = bench_copy(bench, "keys", BUFFER_OPAQUE, keys, tokens * sizeof *keys),
        .site = 5,
        .threshold = (uint32_t)(rate * DROPOUT_RESOLUTION),
        .scale = (float)(1 / (1 - rate)),
    };
    free(keys);
    return dropout;
}

/* Checks a buffer's guards, releases it, and returns its values. */
static float *collect(const struct bench *bench, const struct buffer *buffer)
{
    uint64_t bytes = buffer->count * element_size(bench, buffer->kind);
    unsigned char *image = allocate(bytes + 2 * GUARD_BYTES);
    ASSERT_OK(bench->ops->download(bench->backend, image, buffer->allocation,
                                   bytes + 2 * GUARD_BYTES, &error));
    bench->ops->release(bench->backend, buffer->allocation);
    for (int i = 0; i < GUARD_BYTES; i++)
        if (image[i] != POISON || image[GUARD_BYTES + bytes + i] != POISON)
            fail_msg("%s wrote outside \"%s\"", bench->backend->description, buffer->name);

    const void *inside = image + GUARD_BYTES;
    float *values = allocate(buffer->count * sizeof *values);
    if (buffer->kind == BUFFER_OPAQUE)
        memset(values, 0, buffer->count * sizeof *values);
    else if (buffer->kind == BUFFER_DOUBLES)
        for (uint64_t i = 0; i < buffer->count; i++)
            values[i] = (float)((const double *)inside)[i];
    else if (element_size(bench, buffer->kind) == sizeof(float))
        memcpy(values, inside, bytes);
    else
        for (uint64_t i = 0; i < buffer->count; i++)
            values[i] = decode(((const uint16_t *)inside)[i], format_of(bench));
    free(image);
    return values;
}

/* Every value is held to a few roundings of its own size and of the buffer's typical size. */
static double worst_error(const struct buffer *buffer, const float *actual, const float *expected,
                          enum bert_precision precision)
{
    static const double tolerances[] = {
        [BERT_PRECISION_FP32] = 5e-5, [BERT_PRECISION_BF16] = 4e-2, [BERT_PRECISION_FP16] = 5e-3};
    double squares = 0;
    for (uint64_t i = 0; i < buffer->count; i++)
        squares += (double)expected[i] * expected[i];
    double typical = sqrt(squares / (double)buffer->count) + 1e-30;
    double worst = 0;
    for (uint64_t i = 0; i < buffer->count; i++) {
        double allowed = tolerances[precision] * (fabsf(expected[i]) + typical);
        double error = fabsf(actual[i] - expected[i]) / allowed;
        if (!(error <= 1))
            fail_msg("%s[%llu] of %llu is %g on the GPU, but %g on the CPU", buffer->name,
                     (unsigned long long)i, (unsigned long long)buffer->count, actual[i],
                     expected[i]);
        worst = fmax(worst, error);
    }
    return worst;
}

double bench_compare(struct bert_backend *cpu, struct bert_backend *gpu, scenario *play,
                     const int *shape)
{
    struct bench on_cpu = {.backend = cpu, .ops = cpu->ops};
    struct bench on_gpu = {.backend = gpu, .ops = gpu->ops};
    play(&on_gpu, shape);
    play(&on_cpu, shape);
    double worst = 0;
    for (int i = 0; i < on_cpu.buffer_count; i++) {
        float *expected = collect(&on_cpu, &on_cpu.buffers[i]);
        float *actual = collect(&on_gpu, &on_gpu.buffers[i]);
        worst = fmax(worst, worst_error(&on_cpu.buffers[i], actual, expected, gpu->precision));
        free(expected);
        free(actual);
    }
    return worst;
}
