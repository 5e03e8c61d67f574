#include "common/sum/sum.h"

#include <fenv.h>
#include <stdatomic.h>

#include "common/sum/kernels.h"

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

void sum_run_with(sum_kernel *kernel, const struct sum_task *task)
{
    /* Frameworks turn on flush-to-zero, and our threads inherit it from theirs. */
    femode_t callers_mode;
    fegetmode(&callers_mode);
    fesetmode(FE_DFL_MODE); /* NOLINT(performance-no-int-to-ptr) */
    sum_scalar(task, kernel ? kernel(task) : 0);
    fesetmode(&callers_mode);
}

void sum_run(const struct sum_task *task)
{
    sum_run_with(best_instruction_set()->kernel, task);
}
