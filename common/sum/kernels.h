/* The implementations behind sum_run(), one for each instruction set. */
#pragma once

#include <stdbool.h>

#include "common/sum/sum.h"

/* Handles the task's whole vectors, and returns how many elements that was. */
typedef size_t sum_kernel(const struct sum_task *task);

/* Each exists only on its own architecture. */
sum_kernel sum_avx512, sum_avx2, sum_neon;

/* The reference. It handles the elements from `first` on. */
void sum_scalar(const struct sum_task *task, size_t first);

struct instruction_set {
    const char *name;
    bool (*present)(void); /* NULL if every CPU of the architecture has it */
    sum_kernel *kernel;    /* NULL for the scalar reference */
};

/* Best first, and ending with the scalar reference. */
extern const struct instruction_set sum_instruction_sets[];

/* sum_run() with a given kernel, which may be NULL. */
void sum_run_with(sum_kernel *kernel, const struct sum_task *task);
