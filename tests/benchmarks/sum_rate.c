/* sum-rate: how fast the kernels read their inputs on one core, beside memcpy() of the same inputs.
 * It prints a line for each task and size: the task, an input's bytes, and both rates in bytes/s.
 */
#include <err.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/util.h"
#include "common/sum/sum.h"

#define LARGEST (64 * MIB)

enum {
    INPUTS = 4,
    TRIES = 5,
};

static const struct {
    const char *name;
    struct sum_task task;
} kinds[] = {
    {"sum of 4 f32", {.input_count = INPUTS, .dtype = DTYPE_F32}},
    {"sum of 4 bf16", {.input_count = INPUTS, .dtype = DTYPE_BF16}},
    {"sum of 4 f16", {.input_count = INPUTS, .dtype = DTYPE_F16}},
    {"sum of 4 int8", {.input_count = INPUTS, .input_wire = WIRE_INT8, .output_wire = WIRE_INT8}},
    {"f32 to bf16", {.input_count = 1, .output_wire = WIRE_BF16}},
    {"f32 to int8", {.input_count = 1, .output_wire = WIRE_INT8}},
};

static uint64_t input_bytes(const struct sum_task *task)
{
    return wire_bytes(task->input_wire, task->dtype, task->count);
}

static void copy_inputs(const struct sum_task *task)
{
    for (uint32_t i = 0; i < task->input_count; i++)
        memcpy(task->output, task->inputs[i], input_bytes(task));
}

/* The best of several tries. */
static double rate_of(void (*run)(const struct sum_task *), const struct sum_task *task)
{
    uint64_t repeats = LARGEST / input_bytes(task);
    double best = INFINITY;
    for (int try = 0; try < TRIES; try++) {
        double start = clock_now();
        for (uint64_t i = 0; i < repeats; i++)
            run(task);
        best = fmin(best, clock_now() - start);
    }
    return (double)(repeats * task->input_count * input_bytes(task)) / best;
}

/* Read as any type, these bytes are ordinary numbers. */
static void *filled(void)
{
    void *memory = aligned_alloc(4 * KIB, LARGEST);
    if (!memory)
        errx(1, "out of memory");
    return memset(memory, 0x3c, LARGEST);
}

int main(void)
{
    const void *inputs[INPUTS];
    for (int i = 0; i < INPUTS; i++)
        inputs[i] = filled();
    void *output = filled();
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        for (uint64_t bytes = 256 * KIB; bytes <= LARGEST; bytes *= 256) {
            struct sum_task task = kinds[i].task;
            task.inputs = inputs;
            task.output = output;
            task.count = wire_capacity(task.input_wire, task.dtype, bytes);
            printf("%s,%zu,%.0f,%.0f\n", kinds[i].name, (size_t)bytes, rate_of(sum_run, &task),
                   rate_of(copy_inputs, &task));
        }
    }
    return 0;
}
