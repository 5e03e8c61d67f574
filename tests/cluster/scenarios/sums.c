/* Scenarios that check values. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "scenario.h"

enum kind {
    ALLREDUCE,
    PUSH_PULL,
    REDUCE,
    REDUCE_SCATTER,
    BROADCAST,
    ALLGATHER,
    GATHER,
    ALL_TO_ALL,
    SCATTER
};

enum {
    GUARD = 0x5a
};

struct trial {
    const struct rank *self;
    enum kind kind;
    gradsum_dtype dtype;
    gradsum_op op;
    uint64_t count;
    int root;
    bool in_place;
    uint64_t number;
};

static double input_of(const struct trial *trial, int rank, uint64_t index)
{
    int value = (int)(mix(index * 64 + (uint64_t)rank + (trial->number << 40)) % 16);
    return trial->dtype == GRADSUM_U8 ? value : value - 8;
}

static double reduction_at(const struct trial *trial, uint64_t index)
{
    double sum = 0;
    double least = INFINITY;
    double most = -INFINITY;
    for (int rank = 0; rank < trial->self->size; rank++) {
        double value = input_of(trial, rank, index);
        sum += value;
        least = fmin(least, value);
        most = fmax(most, value);
    }
    double mean = sum / trial->self->size;
    return (const double[]){sum, trial->dtype >= GRADSUM_I32 ? floor(mean) : mean, least,
                            most}[trial->op];
}

static double expected_at(const struct trial *trial, uint64_t index)
{
    uint64_t own_block = (uint64_t)trial->self->rank * trial->count;
    switch (trial->kind) {
    case REDUCE_SCATTER:
        return reduction_at(trial, own_block + index);
    case BROADCAST:
        return input_of(trial, trial->root, index);
    case ALLGATHER:
    case GATHER:
        return input_of(trial, (int)(index / trial->count), index % trial->count);
    case ALL_TO_ALL:
        return input_of(trial, (int)(index / trial->count), own_block + index % trial->count);
    case SCATTER:
        return input_of(trial, trial->root, own_block + index);
    default:
        return reduction_at(trial, index);
    }
}

/* Only a mean over a number of ranks that is no power of two has to round. */
static double tolerance(const struct trial *trial)
{
    int size = trial->self->size;
    if (trial->op != GRADSUM_MEAN || trial->dtype >= GRADSUM_I32 || (size & (size - 1)) == 0)
        return 0;
    return size_of(trial->dtype) == 2 ? 0x1p-4 : 1e-6;
}

static gradsum_status issue(const struct trial *trial, const char *input, char *output)
{
    gradsum_context *job = trial->self->job;
    uint64_t count = trial->count;
    gradsum_dtype dtype = trial->dtype;
    char name[32];
    switch (trial->kind) {
    case ALLREDUCE:
        return gradsum_allreduce(job, input, output, count, dtype, trial->op, NULL, NULL);
    case PUSH_PULL:
        snprintf(name, sizeof name, "trial %d", (int)trial->number);
        return gradsum_push_pull(job, name, input, output, count, dtype, trial->op, NULL, NULL);
    case REDUCE:
        return gradsum_reduce(job, input, output, count, dtype, trial->op, trial->root, NULL, NULL);
    case REDUCE_SCATTER:
        return gradsum_reduce_scatter(job, input, output, count, dtype, trial->op, NULL, NULL);
    case BROADCAST:
        return gradsum_broadcast(job, output, count, dtype, trial->root, NULL, NULL);
    case ALLGATHER:
        return gradsum_allgather(job, input, output, count, dtype, NULL, NULL);
    case GATHER:
        return gradsum_gather(job, input, output, count, dtype, trial->root, NULL, NULL);
    case ALL_TO_ALL:
        return gradsum_all_to_all(job, input, output, count, dtype, NULL, NULL);
    default:
        return gradsum_scatter(job, input, output, count, dtype, trial->root, NULL, NULL);
    }
}

/* The buffers start at odd addresses, between guard bytes. */
static void run_trial(const struct trial *trial)
{
    const struct rank *self = trial->self;
    enum kind kind = trial->kind;
    uint64_t input_blocks =
        kind == REDUCE_SCATTER || kind == SCATTER || kind == ALL_TO_ALL ? self->size : 1;
    uint64_t output_blocks =
        kind == ALLGATHER || kind == GATHER || kind == ALL_TO_ALL ? self->size : 1;
    size_t block = trial->count * size_of(trial->dtype);
    size_t span = (input_blocks > 1 ? input_blocks : output_blocks) * block + 2;
    char *memory = memset(allocate(2 * span), GUARD, 2 * span);
    char *input = memory + 1;
    char *output = input + span;
    if ((trial->in_place && kind != ALL_TO_ALL) || kind == BROADCAST) {
        output = input + self->rank % input_blocks * block;
        input += self->rank % output_blocks * block;
    }
    for (uint64_t i = 0; i < input_blocks * trial->count; i++)
        put(input, trial->dtype, i, input_of(trial, self->rank, i));
    char *before = memcpy(allocate(2 * span), memory, 2 * span);

    bool is_root = self->rank == trial->root;
    bool receives = is_root || (kind != REDUCE && kind != GATHER);
    must(issue(trial, kind == SCATTER && !is_root ? NULL : input, receives ? output : NULL));

    for (uint64_t i = 0; receives && i < output_blocks * trial->count; i++)
        CHECK(fabs(get(output, trial->dtype, i) - expected_at(trial, i)) <= tolerance(trial));
    if (receives)
        memcpy(before + (output - memory), output, output_blocks * block);
    CHECK(memcmp(before, memory, 2 * span) == 0);
    free(before);
    free(memory);
}

/* The word is the largest count, which is tried on a sample of the cases. */
void run_collectives(const struct rank *self)
{
    const uint64_t counts[] = {0, 1, 3, 1000, strtoull(self->word, NULL, 10)};
    struct trial trial = {.self = self};
    for (trial.kind = ALLREDUCE; trial.kind <= SCATTER; trial.kind++) {
        gradsum_op last_op = trial.kind <= REDUCE_SCATTER ? GRADSUM_MAX : GRADSUM_SUM;
        for (trial.dtype = GRADSUM_F32; trial.dtype <= GRADSUM_U8; trial.dtype++) {
            for (trial.op = GRADSUM_SUM; trial.op <= last_op; trial.op++) {
                bool sampled = (trial.kind + trial.dtype) % (last_op + 1) == trial.op;
                for (int size = 0; size < (sampled ? 5 : 4); size++) {
                    trial.count = counts[size];
                    trial.root = (int)(mix(++trial.number) % (uint64_t)self->size);
                    trial.in_place = mix(~trial.number) % 2;
                    run_trial(&trial);
                }
            }
        }
        must(gradsum_barrier(self->job, NULL, NULL));
    }
}

static double reduce_one(const struct rank *self, gradsum_dtype dtype, gradsum_op op, double value)
{
    char element[8];
    put(element, dtype, 0, value);
    must(gradsum_allreduce(self->job, element, element, 1, dtype, op, NULL, NULL));
    return get(element, dtype, 0);
}

/* Near either end of the range on all ranks, or anywhere in it. */
static int64_t extreme_value(int rank, uint64_t index)
{
    uint64_t bits = mix(index * 64 + (uint64_t)rank);
    int64_t margin = (int64_t)(bits % 3);
    return (const int64_t[]){INT64_MAX - margin, INT64_MIN + margin, -margin,
                             (int64_t)(bits << 32 ^ mix(bits))}[index % 4];
}

static void check_i64_means(const struct rank *self)
{
    enum {
        COUNT = 5003
    };
    int64_t values[COUNT];
    for (uint64_t i = 0; i < COUNT; i++)
        values[i] = extreme_value(self->rank, i);
    must(
        gradsum_allreduce(self->job, values, values, COUNT, GRADSUM_I64, GRADSUM_MEAN, NULL, NULL));
    for (uint64_t i = 0; i < COUNT; i++) {
        __int128 remainder = -(__int128)values[i] * self->size;
        for (int rank = 0; rank < self->size; rank++)
            remainder += extreme_value(rank, i);
        CHECK(remainder >= 0 && remainder < self->size);
    }
}

/* For two ranks or more. */
void run_numerics(const struct rank *self)
{
    bool last = self->rank == self->size - 1;
    CHECK(reduce_one(self, GRADSUM_F16, GRADSUM_MEAN, 60000) == 60000);
    CHECK(reduce_one(self, GRADSUM_F16, GRADSUM_MEAN, 0x1p-24) == 0x1p-24);
    CHECK(reduce_one(self, GRADSUM_U8, GRADSUM_MEAN, 250) == 250);
    CHECK(reduce_one(self, GRADSUM_U8, GRADSUM_SUM, 250) == 250 * self->size % 256);
    CHECK(reduce_one(self, GRADSUM_I32, GRADSUM_MEAN, INT32_MAX) == INT32_MAX);
    CHECK(reduce_one(self, GRADSUM_I32, GRADSUM_MEAN, last ? -1 : 0) == -1);
    check_i64_means(self);
    CHECK(reduce_one(self, GRADSUM_F32, GRADSUM_MEAN, last ? INFINITY : 1) == INFINITY);
    CHECK(isnan(reduce_one(self, GRADSUM_F32, GRADSUM_MIN, last ? NAN : 1)));
    CHECK(isnan(reduce_one(self, GRADSUM_F64, GRADSUM_MAX, last ? 1 : NAN)));
}

/* Each collective reads or overwrites a buffer of the one before, and only the last is waited for.
 */
void run_chain(const struct rank *self)
{
    const uint64_t count = 3001, total = count * self->size;
    uint32_t *all = allocate(total * sizeof *all), *own = allocate(count * sizeof *own);
    uint32_t *zeros = allocate(total * sizeof *zeros), factor = (uint32_t)self->size;
    for (uint32_t i = 0; i < total; i++)
        all[i] = i;
    gradsum_context *job = self->job;
    gradsum_handle *handles[5];
    must(gradsum_allreduce(job, all, all, total, GRADSUM_I32, GRADSUM_SUM, NULL, &handles[0]));
    must(gradsum_allreduce(job, all + 1, all + 1, 1, GRADSUM_I32, GRADSUM_SUM, NULL, &handles[1]));
    must(gradsum_reduce_scatter(job, all, own, count, GRADSUM_I32, GRADSUM_SUM, NULL, &handles[2]));
    must(gradsum_allreduce(job, zeros, all, total, GRADSUM_I32, GRADSUM_SUM, NULL, &handles[3]));
    must(gradsum_allgather(job, own, all, count, GRADSUM_I32, NULL, &handles[4]));
    must(gradsum_wait(handles[4]));
    for (uint32_t i = 0; i < total; i++)
        CHECK(all[i] == i * factor * factor * (i == 1 ? factor : 1));
    for (int i = 0; i < 5; i++)
        finish(handles[i]);
    free(all);
    free(own);
    free(zeros);
}

static float rough_value(int rank, uint64_t index)
{
    uint64_t bits = mix(index * 64 + (uint64_t)rank);
    return ldexpf((float)(bits % 2000001) - 1e6F, -(int)(bits >> 32 & 15));
}

/* Sums that round at every step must have the bits of adding each machine's ranks in order, and
 * then the machines in order. */
void run_rank_order(const struct rank *self)
{
    enum {
        COUNT = 700001
    };
    float *values = allocate(COUNT * sizeof *values);
    for (uint64_t i = 0; i < COUNT; i++)
        values[i] = rough_value(self->rank, i);
    must(gradsum_push_pull(self->job, "rough", values, values, COUNT, GRADSUM_F32, GRADSUM_MEAN,
                           NULL, NULL));

    int local_size = gradsum_local_size(self->job);
    for (uint64_t i = 0; i < COUNT; i++) {
        float sum = 0;
        for (int first = 0; first < self->size; first += local_size) {
            float machine = 0;
            for (int rank = first; rank < first + local_size; rank++)
                machine += rough_value(rank, i);
            sum += machine;
        }
        CHECK(values[i] == sum / (float)self->size);
    }
    free(values);
}

/* Checks one sum after another, with little CPU, until the file named by the word exists. One rank
 * is late for each, so that the others' chunks are nearly always unanswered. */
void run_paced(const struct rank *self)
{
    struct trial trial = {.self = self, .dtype = GRADSUM_F32, .op = GRADSUM_SUM, .count = 20011};
    must(gradsum_barrier(self->job, NULL, NULL));
    announce(self);
    uint64_t round = 0;
    for (; !reduce_one(self, GRADSUM_I32, GRADSUM_MAX, access(self->word, F_OK) == 0); round++) {
        /* The number is also the tensor's name, and names are never forgotten. */
        trial.number = round % 16;
        trial.kind = mix(round) % 2 ? PUSH_PULL : ALLREDUCE;
        trial.in_place = mix(~round) % 2;
        if (round % (uint64_t)self->size == (uint64_t)self->rank)
            usleep(50000);
        run_trial(&trial);
    }
    printf("checked %d sums\n", (int)round);
}
