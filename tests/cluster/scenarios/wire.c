/* The wire formats: how near their results are, and what those may depend on. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "scenario.h"

enum {
    COUNT = 10007,
    BLOCK = 64,
    INFINITE_AT = 70, /* and -inf and NaN after it, in the last rank's input */
};

struct trial {
    const struct rank *self;
    gradsum_options options;
    float *input; /* a block of COUNT for each rank */
    float *output;
    uint64_t digest; /* of every result so far */
};

/* Blocks differ in size, so that one scale for several would be too coarse. */
static float limit_at(uint64_t index)
{
    return 1.0F / (float)(1 << index % COUNT / BLOCK % 8);
}

static float input_of(const struct rank *self, int rank, uint64_t index)
{
    const float specials[] = {INFINITY, -INFINITY, NAN};
    if (rank == self->size - 1 && index >= INFINITE_AT && index < INFINITE_AT + 3)
        return specials[index - INFINITE_AT];
    return ((float)(mix(index * self->size + rank) % 2001) / 1000 - 1) * limit_at(index);
}

/* The output holds the tensor from element `first` on. Returns a digest of it. */
static uint64_t check_output(struct trial *trial, gradsum_op op, uint64_t first)
{
    static const double roundings[] = {[GRADSUM_WIRE_BF16] = 0x1p-8,
                                       [GRADSUM_WIRE_FP16] = 0x1p-11,
                                       [GRADSUM_WIRE_INT8] = 1.0 / 124};
    const struct rank *self = trial->self;
    double divisor = op == GRADSUM_MEAN ? self->size : 1;
    double tolerance = 2 * roundings[trial->options.wire] * self->size / divisor;
    uint64_t digest = 0;
    for (uint64_t i = 0; i < COUNT; i++) {
        double exact = 0, found = trial->output[i];
        for (int rank = 0; rank < self->size; rank++)
            exact += input_of(self, rank, first + i) / divisor;
        CHECK(isnan(exact) ? isnan(found)
                           : found == exact || fabs(found - exact) <= tolerance * limit_at(i));
        uint32_t bits;
        memcpy(&bits, &trial->output[i], sizeof bits);
        digest = mix(digest) + bits;
    }
    trial->digest = mix(trial->digest) + digest;
    return digest;
}

/* In place. */
static uint64_t push_pull(struct trial *trial, const char *prefix, uint32_t use_count)
{
    char name[32];
    snprintf(name, sizeof name, "%s as %d", prefix, (int)trial->options.wire);
    gradsum_options options = trial->options;
    options.use_count = use_count;
    memcpy(trial->output, trial->input, COUNT * sizeof(float));
    must(gradsum_push_pull(trial->self->job, name, trial->output, trial->output, COUNT, GRADSUM_F32,
                           GRADSUM_MEAN, &options, NULL));
    return check_output(trial, GRADSUM_MEAN, 0);
}

static uint64_t allreduce(struct trial *trial, uint32_t use_count)
{
    gradsum_options options = trial->options;
    options.use_count = use_count;
    must(gradsum_allreduce(trial->self->job, trial->input, trial->output, COUNT, GRADSUM_F32,
                           GRADSUM_SUM, &options, NULL));
    return check_output(trial, GRADSUM_SUM, 0);
}

static void run_every_reduction(struct trial *trial)
{
    const struct rank *self = trial->self;
    trial->options.use_count = 9;
    must(gradsum_reduce(self->job, trial->input, trial->output, COUNT, GRADSUM_F32, GRADSUM_MEAN,
                        self->size - 1, &trial->options, NULL));
    if (self->rank == self->size - 1)
        check_output(trial, GRADSUM_MEAN, 0);
    must(gradsum_reduce_scatter(self->job, trial->input, trial->output, COUNT, GRADSUM_F32,
                                GRADSUM_SUM, &trial->options, NULL));
    check_output(trial, GRADSUM_SUM, (uint64_t)self->rank * COUNT);
    must(gradsum_allreduce(self->job, NULL, NULL, 0, GRADSUM_F32, GRADSUM_SUM, &trial->options,
                           NULL));

    int64_t own = (int64_t)(mix(allreduce(trial, 7) + push_pull(trial, "weight", 7))), least;
    must(gradsum_allreduce(self->job, &own, &least, 1, GRADSUM_I64, GRADSUM_MIN, NULL, NULL));
    CHECK(own == least);
}

static struct trial open_trial(const struct rank *self)
{
    uint64_t count = (uint64_t)self->size * COUNT;
    struct trial trial = {self, GRADSUM_OPTIONS_INIT, allocate(count * sizeof(float)),
                          allocate(COUNT * sizeof(float)), 0};
    for (uint64_t i = 0; i < count; i++)
        trial.input[i] = input_of(self, self->rank, i);
    return trial;
}

static uint64_t close_trial(struct trial *trial)
{
    free(trial->input);
    free(trial->output);
    return trial->digest;
}

uint64_t digest_wire_formats(const struct rank *self)
{
    struct trial trial = open_trial(self);
    for (int wire = GRADSUM_WIRE_BF16; wire <= GRADSUM_WIRE_INT8; wire++) {
        trial.options.wire = (gradsum_wire)wire;
        run_every_reduction(&trial);
    }
    return close_trial(&trial);
}

/* With the word "late", other names have taken the first ids. */
void run_wire(const struct rank *self)
{
    float other = 0;
    if (strcmp(self->word, "late") == 0)
        must(gradsum_push_pull(self->job, "other", &other, &other, 1, GRADSUM_F32, GRADSUM_SUM,
                               NULL, NULL));
    printf("digest of rank %d: %" PRIx64 "\n", self->rank, digest_wire_formats(self));
}

void run_use_counts(const struct rank *self)
{
    struct trial trial = open_trial(self);
    trial.options.wire = GRADSUM_WIRE_INT8;
    uint64_t first = allreduce(&trial, 0), second = allreduce(&trial, 0);
    CHECK(first != second && allreduce(&trial, 2) == second && allreduce(&trial, 1) == first);

    first = push_pull(&trial, "weight", 0);
    CHECK(push_pull(&trial, "bias", 0) != first);
    second = push_pull(&trial, "weight", 0);
    CHECK(first != second && push_pull(&trial, "weight", 2) == second);
    CHECK(push_pull(&trial, "weight", 1) == first);
    close_trial(&trial);
}

/* Each rank's 60000 fits in fp16, but no sum of two does. */
void run_wire_means(const struct rank *self)
{
    gradsum_options options = GRADSUM_OPTIONS_INIT;
    options.wire = GRADSUM_WIRE_FP16;
    float value = 60000;
    must(
        gradsum_allreduce(self->job, &value, &value, 1, GRADSUM_F32, GRADSUM_MEAN, &options, NULL));
    CHECK(value == 60000);
}

/* The last rank differs in what the word says: "format" or "use", and then "-named" or not. */
void run_wire_disagree(const struct rank *self)
{
    struct trial trial = open_trial(self);
    bool is_last = self->rank == self->size - 1;
    trial.options.wire =
        is_last && strstr(self->word, "format") ? GRADSUM_WIRE_BF16 : GRADSUM_WIRE_INT8;
    trial.options.use_count = is_last && strstr(self->word, "use") ? 5 : 0;
    must(strstr(self->word, "named")
             ? gradsum_push_pull(self->job, "weight", trial.input, trial.output, COUNT, GRADSUM_F32,
                                 GRADSUM_SUM, &trial.options, NULL)
             : gradsum_allreduce(self->job, trial.input, trial.output, COUNT, GRADSUM_F32,
                                 GRADSUM_SUM, &trial.options, NULL));
    CHECK(!"the sum went through");
}
