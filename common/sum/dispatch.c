#include "common/sum/sum.h"

#include <fenv.h>
#include <stdalign.h>
#include <stdatomic.h>

#include "common/base/util.h"
#include "common/sum/kernels.h"

enum {
    INPUTS_PER_PASS = 8,
    PARTIAL_COUNT = 8192,
};

#ifdef __x86_64__
#include <cpuid.h>

static bool has_avx512(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq");
}

static bool has_avx2(void)
{
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
}
#endif

const struct instruction_set sum_instruction_sets[] = {
#if defined(__x86_64__)
    {"avx512", has_avx512, sum_avx512},
    {"avx2", has_avx2, sum_avx2},
#elif defined(__aarch64__)
    {"neon", NULL, sum_neon},
#endif
    {"scalar", NULL, NULL},
};

/* The answer is kept because CPUID traps to the hypervisor in a virtual machine. */
static const struct instruction_set *best_instruction_set(void)
{
    static const struct instruction_set *_Atomic known;
    const struct instruction_set *best = atomic_load_explicit(&known, memory_order_relaxed);
    if (best)
        return best;
    best = sum_instruction_sets;
    while (best->present && !best->present())
        best++;
    atomic_store_explicit(&known, best, memory_order_relaxed);
    return best;
}

static void run_pass(sum_kernel *kernel, const struct sum_task *task)
{
    sum_scalar(task, kernel ? kernel(task) : 0);
}

/* A CPU prefetches only so many streams. From memory, 32 inputs are summed 1.7 times as fast eight
 * at a time, and a partial sum in f32 has the bits that it would have in a register. */
static void run_passes(sum_kernel *kernel, const struct sum_task *task)
{
    alignas(64) float partial[PARTIAL_COUNT];
    for (size_t at = 0; at < task->count; at += PARTIAL_COUNT) {
        for (uint32_t next = 0; next < task->input_count;) {
            const void *inputs[1 + INPUTS_PER_PASS] = {partial};
            struct sum_task pass = *task;
            pass.inputs = inputs;
            pass.count = min_u64(PARTIAL_COUNT, task->count - at);
            pass.input_count = next > 0;
            for (int i = 0; i < INPUTS_PER_PASS && next < task->input_count; i++)
                inputs[pass.input_count++] =
                    (const char *)task->inputs[next++] + at * sizeof(float);
            bool is_last = next == task->input_count;
            pass.output = is_last ? (char *)task->output + at * sizeof(float) : (char *)partial;
            pass.reduction =
                !is_last && task->reduction == REDUCE_MEAN ? REDUCE_SUM : task->reduction;
            run_pass(kernel, &pass);
        }
    }
}

void sum_run_with(sum_kernel *kernel, const struct sum_task *task)
{
    /* Frameworks turn on flush-to-zero, and our threads inherit it from theirs. */
    femode_t callers_mode;
    fegetmode(&callers_mode);
    fesetmode(FE_DFL_MODE); /* NOLINT(performance-no-int-to-ptr) */
    bool is_wide = task->input_count > INPUTS_PER_PASS && task->dtype == DTYPE_F32 &&
                   sum_task_wire(task) == WIRE_EXACT;
    (is_wide ? run_passes : run_pass)(kernel, task);
    fesetmode(&callers_mode);
}

void sum_run(const struct sum_task *task)
{
    sum_run_with(best_instruction_set()->kernel, task);
}
