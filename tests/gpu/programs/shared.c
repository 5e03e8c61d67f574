/* Sums and means of which NCCL may take a part. The values give one result in any order and type.
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/sum/sum.h"
#include "tests/gpu/programs/scenario.h"

enum {
    COUNT = 9001,
    BYTES = COUNT * 8,
};

static const struct form {
    enum dtype dtype;
    gradsum_wire wire;
} forms[] = {
    {DTYPE_F32, GRADSUM_WIRE_EXACT},  {DTYPE_F32, GRADSUM_WIRE_BF16},
    {DTYPE_F32, GRADSUM_WIRE_FP16},   {DTYPE_F16, GRADSUM_WIRE_EXACT},
    {DTYPE_BF16, GRADSUM_WIRE_EXACT}, {DTYPE_F64, GRADSUM_WIRE_EXACT},
    {DTYPE_I32, GRADSUM_WIRE_EXACT},
};

/* Each form, as a sum or a mean, named or not. */
struct trial {
    struct form form;
    bool is_mean, is_named;
    void *input, *output;
    gradsum_handle *handle;
};

/* A rank of -1 gives the result. A mean's terms are so large that their sum would overflow f16. */
static float value_at(const struct rank *self, const struct trial *trial, int rank, int index)
{
    int sum = 0;
    for (int each = 0; each < self->size; each++)
        sum += rank < 0 || each == rank ? (int)(mix(index * 131 + each) % 4) : 0;
    int factor = rank < 0 ? 1 : self->size;
    return (float)(trial->is_mean ? sum * factor * 2048 : sum);
}

static void *values_of(const struct rank *self, const struct trial *trial, int rank)
{
    float *singles = host_bytes(BYTES);
    void *values = host_bytes(BYTES);
    enum dtype dtype = trial->form.dtype;
    for (int i = 0; i < COUNT; i++) {
        singles[i] = value_at(self, trial, rank, i);
        if (dtype == DTYPE_F64)
            ((double *)values)[i] = singles[i];
        else if (dtype == DTYPE_I32)
            ((int32_t *)values)[i] = (int32_t)singles[i];
    }
    if (dtype != DTYPE_F64 && dtype != DTYPE_I32)
        sum_run(&(struct sum_task){values, (const void *[]){singles}, 1, COUNT, DTYPE_F32,
                                   .output_wire = dtype == DTYPE_F32   ? WIRE_EXACT
                                                  : dtype == DTYPE_F16 ? WIRE_F16
                                                                       : WIRE_BF16});
    free(singles);
    return values;
}

static void start(const struct rank *self, struct trial *trial, size_t number)
{
    gradsum_options options = self->options;
    gradsum_op op = trial->is_mean ? GRADSUM_MEAN : GRADSUM_SUM;
    gradsum_dtype dtype = (gradsum_dtype)trial->form.dtype;
    char name[24];
    snprintf(name, sizeof name, "%zu", number);
    options.wire = trial->form.wire;
    options.priority = (int)(number % 3);
    must(self, trial->is_named ? gradsum_push_pull(self->job, name, trial->input, trial->output,
                                                   COUNT, dtype, op, &options, &trial->handle)
                               : gradsum_allreduce(self->job, trial->input, trial->output, COUNT,
                                                   dtype, op, &options, &trial->handle));
}

static void finish(const struct rank *self, const struct trial *trial, size_t number)
{
    char *found = host_bytes(BYTES), *expected = values_of(self, trial, -1);
    must(self, gradsum_stream_wait(trial->handle, self->consumer));
    gradsum_release(trial->handle);
    copy(self, found, trial->output, BYTES, self->consumer);
    synchronize(self, self->consumer);
    for (size_t at = 0; at < COUNT * dtype_size(trial->form.dtype); at++)
        expect(found[at] == expected[at], "rank %d, trial %zu: byte %zu is wrong", self->rank,
               number, at);
    free(found);
    free(expected);
}

/* For up to six ranks. Each starts the named tensors in its own order, among the collectives. */
void run_shared(struct rank *self)
{
    enum {
        TRIALS = 4 * COUNT_OF(forms)
    };
    struct trial trials[TRIALS];
    for (size_t i = 0; i < TRIALS; i++) {
        struct trial *trial = &trials[i];
        *trial = (struct trial){forms[i / 4], i / 2 % 2, i % 2, .input = gpu_bytes(self, BYTES)};
        trial->output = i % 3 ? trial->input : gpu_bytes(self, BYTES);
        void *values = values_of(self, trial, self->rank);
        copy(self, trial->input, values, BYTES, self->producer);
        synchronize(self, self->producer);
        free(values);
    }
    for (size_t i = 0; i < TRIALS; i++) {
        size_t number = i % 2 ? (i + 6 * (size_t)self->rank) % TRIALS : i;
        usleep(mix(self->rank * 100 + i) % 2000);
        start(self, &trials[number], number);
    }
    for (size_t i = 0; i < TRIALS; i++)
        finish(self, &trials[i], i);
}
