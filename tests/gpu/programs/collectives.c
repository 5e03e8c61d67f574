/* Runs each operation on host memory and on the GPU, and compares every byte of the two, with the
 * bytes around the buffers. The values are such that the order of a sum does not matter. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/types.h"
#include "tests/gpu/programs/scenario.h"

enum kind {
    PUSH_PULL,
    ALLREDUCE,
    REDUCE,
    REDUCE_SCATTER,
    BROADCAST, /* from here on, nothing is reduced */
    ALLGATHER,
    GATHER,
    SCATTER,
    ALL_TO_ALL,
    KIND_COUNT,
};

enum {
    GUARD_BYTES = 8, /* which also leaves the buffers no better aligned than they must be */
    MAX_TRIALS = KIND_COUNT * DTYPE_PUBLIC_COUNT * REDUCE_COUNT,
};

/* Both buffers lie in one area, of which there is a copy on the host and one on the GPU. */
struct trial {
    enum kind kind;
    enum dtype dtype;
    gradsum_op op;
    int root;
    uint64_t count;
    size_t input_at, output_at, bytes;
    bool waits_at_once; /* so its steps are enqueued ahead of the network */
    char name[96];
    char *host, *gpu, *source;
    gradsum_handle *on_host, *on_gpu;
};

struct format {
    int fraction_bits, exponent_bits;
};

static struct format format_of(enum dtype dtype)
{
    static const struct format formats[DTYPE_PUBLIC_COUNT] = {[DTYPE_F32] = {23, 8},
                                                              [DTYPE_F16] = {10, 5},
                                                              [DTYPE_BF16] = {7, 8},
                                                              [DTYPE_F64] = {52, 11}};
    return formats[dtype];
}

static uint64_t infinity_of(struct format format)
{
    return ((1ULL << format.exponent_bits) - 1) << format.fraction_bits;
}

/* Each position of the tensor tries one hard case, which all ranks build together. */
static uint64_t float_bits(enum dtype dtype, uint64_t index, int rank, int size)
{
    struct format format = format_of(dtype);
    uint64_t dice = mix(index * 131 + rank), infinity = infinity_of(format);
    uint64_t sign = (dice & 1) << (format.fraction_bits + format.exponent_bits);
    uint64_t unit = 1ULL << format.fraction_bits, one = infinity / 2 & infinity;
    bool singled_out = mix(index) % size == (uint64_t)rank;
    switch (index % 16) {
    case 0: /* one rank has a NaN */
        return singled_out ? sign | infinity | 1 : one;
    case 1:
        return singled_out ? sign | infinity : one;
    case 2: /* zeros of both signs */
        return sign;
    case 3: /* subnormals */
        return 1 + dice % 3;
    case 4: /* in f16, a sum overflows where the mean does not */
        return (one + 15 * unit) | unit / 4 * 3;
    default: /* eight significant bits, so that 16-bit sums must not be rounded on the way */
        return sign | (one + (dice >> 8) % 4 * unit) | (dice >> 16) % 128 * (unit / 128);
    }
}

/* Powers of two, whose products on the way leave the range of f16. */
static uint64_t factor_bits(enum dtype dtype, uint64_t index, int rank, int size)
{
    struct format format = format_of(dtype);
    uint64_t infinity = infinity_of(format), one = infinity / 2 & infinity;
    uint64_t sign = (mix(index * 131 + rank) & 1) << (format.fraction_bits + format.exponent_bits);
    uint64_t exponent = mix(index * 137 + rank) % (size > 8 ? 4 : 12) << format.fraction_bits;
    if (index % 16 < 3)
        return float_bits(dtype, index, rank, size);
    return sign | (rank % 3 == 2 ? one - exponent : one + exponent);
}

static void fill(const struct rank *self, const struct trial *trial, uint64_t count)
{
    size_t size = dtype_size(trial->dtype);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t bits = dtype_is_integer(trial->dtype)
                            ? mix(i * 131 + self->rank)
                            : (trial->op == GRADSUM_PRODUCT ? factor_bits : float_bits)(
                                  trial->dtype, i, self->rank, self->size);
        memcpy(trial->host + trial->input_at + i * size, &bits, size);
    }
}

static void lay_out(const struct rank *self, struct trial *trial, bool in_place)
{
    enum kind kind = trial->kind;
    size_t block = trial->count * dtype_size(trial->dtype), own = self->rank * block;
    uint64_t inputs = kind == REDUCE_SCATTER || kind >= SCATTER ? self->size : 1;
    uint64_t outputs = kind == ALLGATHER || kind == GATHER || kind == ALL_TO_ALL ? self->size : 1;
    trial->input_at = GUARD_BYTES + (in_place && outputs > 1 ? own : 0);
    trial->output_at = GUARD_BYTES + (in_place ? (inputs > 1 ? own : 0)
                                               : round_up(inputs * block, 8) + GUARD_BYTES);
    trial->bytes = round_up((inputs + outputs) * block, 8) + 4 * GUARD_BYTES;
    trial->host = host_bytes(trial->bytes);
    memset(trial->host, 0x5a, trial->bytes);
    fill(self, trial, inputs * trial->count);
}

/* All in one allocation, which the caller frees: the doubles are slow with many. */
static char *upload(const struct rank *self, struct trial *trials, const struct trial *end)
{
    size_t total = 1;
    for (const struct trial *trial = trials; trial < end; trial++)
        total += 2 * trial->bytes;
    char *memory = gpu_bytes(self, total), *next = memory;
    for (struct trial *trial = trials; trial < end; next += 2 * trial++->bytes) {
        trial->gpu = next;
        trial->source = next + trial->bytes;
        copy(self, trial->source, trial->host, trial->bytes, self->producer);
    }
    return memory;
}

static gradsum_status submit(const struct rank *self, const struct trial *trial, char *area,
                             const gradsum_options *options, gradsum_handle **handle)
{
    gradsum_context *job = self->job;
    void *in = area + trial->input_at, *out = area + trial->output_at;
    gradsum_dtype dtype = (gradsum_dtype)trial->dtype;
    uint64_t count = trial->count;
    char name[128];
    snprintf(name, sizeof name, "%s, %s", trial->name, options ? "GPU" : "host");
    switch (trial->kind) {
    case PUSH_PULL:
        return gradsum_push_pull(job, name, in, out, count, dtype, trial->op, options, handle);
    case ALLREDUCE:
        return gradsum_allreduce(job, in, out, count, dtype, trial->op, options, handle);
    case REDUCE:
        return gradsum_reduce(job, in, out, count, dtype, trial->op, trial->root, options, handle);
    case REDUCE_SCATTER:
        return gradsum_reduce_scatter(job, in, out, count, dtype, trial->op, options, handle);
    case BROADCAST:
        return gradsum_broadcast(job, in, count, dtype, trial->root, options, handle);
    case ALLGATHER:
        return gradsum_allgather(job, in, out, count, dtype, options, handle);
    case GATHER:
        return gradsum_gather(job, in, out, count, dtype, trial->root, options, handle);
    case ALL_TO_ALL:
        return gradsum_all_to_all(job, in, out, count, dtype, options, handle);
    default:
        return gradsum_scatter(job, in, out, count, dtype, trial->root, options, handle);
    }
}

/* The input reaches its place on the caller's stream, just before the call. */
static void start(const struct rank *self, struct trial *trial)
{
    must(self, submit(self, trial, trial->host, NULL, &trial->on_host));
    copy(self, trial->gpu, trial->source, trial->bytes, self->producer);
    must(self, submit(self, trial, trial->gpu, &self->options, &trial->on_gpu));
    if (trial->waits_at_once)
        must(self, gradsum_stream_wait(trial->on_gpu, self->consumer));
}

static bool is_nan(uint64_t bits, enum dtype dtype)
{
    struct format format = format_of(dtype);
    uint64_t magnitude = bits & ((1ULL << (format.fraction_bits + format.exponent_bits)) - 1);
    return !dtype_is_integer(dtype) && magnitude > infinity_of(format);
}

/* The NaN of a plain f32 or f64 sum or product may be NCCL's. */
static void compare(const struct rank *self, const struct trial *trial, const char *result)
{
    size_t size = dtype_size(trial->dtype);
    bool any_nan = size >= 4 && (trial->op == GRADSUM_SUM || trial->op == GRADSUM_PRODUCT) &&
                   trial->kind < BROADCAST;
    for (size_t at = 0; at < trial->bytes; at += size) {
        uint64_t got = 0, expected = 0;
        memcpy(&got, result + at, size);
        memcpy(&expected, trial->host + at, size);
        expect(got == expected ||
                   (any_nan && is_nan(got, trial->dtype) && is_nan(expected, trial->dtype)),
               "rank %d, %s: byte %zu (output at %zu) is %#" PRIx64 ", but on the host %#" PRIx64,
               self->rank, trial->name, at, trial->output_at, got, expected);
    }
}

static void finish(const struct rank *self, struct trial *trial)
{
    char *result = host_bytes(trial->bytes);
    must(self, gradsum_stream_wait(trial->on_gpu, self->consumer));
    copy(self, result, trial->gpu, trial->bytes, self->consumer);
    must(self, gradsum_wait(trial->on_gpu));
    must(self, gradsum_wait(trial->on_host));
    compare(self, trial, result);
    gradsum_release(trial->on_gpu);
    gradsum_release(trial->on_host);
    free(result);
    free(trial->host);
}

/* One in `thinning` of all kinds, types and operations, in flight together. */
static void run_round(const struct rank *self, uint64_t count, unsigned round, unsigned thinning)
{
    struct trial *trials = host_bytes(MAX_TRIALS * sizeof *trials), *end = trials;
    for (unsigned i = 0; i < MAX_TRIALS; i++) {
        *end = (struct trial){i % KIND_COUNT, i / KIND_COUNT % DTYPE_PUBLIC_COUNT,
                              i / KIND_COUNT / DTYPE_PUBLIC_COUNT, .count = count};
        uint64_t dice = mix(i + round * MAX_TRIALS);
        if ((end->kind >= BROADCAST && end->op != GRADSUM_SUM) ||
            !reduction_suits((enum reduction)end->op, end->dtype) || dice % thinning != 0)
            continue;
        /* These share most of their path with sums. A bitwise one costs a call for each local rank.
         */
        bool is_costly = reduction_is_bitwise((enum reduction)end->op) && self->size > 8;
        if (is_costly || (end->op > GRADSUM_MAX && (mix(i) >> 24) % 4 != round))
            continue;
        end->waits_at_once = (dice >> 40) % 2;
        end->root = (int)((dice >> 16) % self->size);
        bool in_place = (mix(i) >> 8) % 2 == round % 2 && end->kind != ALL_TO_ALL;
        snprintf(end->name, sizeof end->name, "kind %d, %s of %s[%" PRIu64 "], root %d%s",
                 end->kind, reduction_name((enum reduction)end->op), dtype_name(end->dtype), count,
                 end->root, in_place ? ", in place" : "");
        lay_out(self, end++, in_place);
    }
    char *memory = upload(self, trials, end);
    for (int pass = 0; pass < 2; pass++) {
        for (struct trial *trial = trials; trial < end; trial++)
            if (trial->waits_at_once == (pass == 0))
                start(self, trial);
    }
    for (struct trial *trial = trials; trial < end; trial++)
        finish(self, trial);
    must(self, gradsum_barrier(self->job, &self->options, NULL));
    self->gpu->free(memory);
    free(trials);
}

/* Nothing; fewer elements than ranks; slices that are all full; and, where BYTEPS_PARTITION_BYTES
 * is small, several partitions with a ragged end. */
static void run_rounds(const struct rank *self, unsigned thinning)
{
    const uint64_t counts[] = {0, 1, 64 * (uint64_t)gradsum_local_size(self->job), 4099};
    for (unsigned round = 0; round < COUNT_OF(counts); round++)
        run_round(self, counts[round], round, thinning);
}

void run_collectives(struct rank *self)
{
    run_rounds(self, 1);
}

void run_some_collectives(struct rank *self)
{
    run_rounds(self, 8);
}
