/* sum-filter NAME: runs the cases on stdin with one instruction set, and writes their outputs to
 * stdout. It needs only libc, so that it can be cross-compiled. Exits with 77 if the CPU lacks the
 * set. A case is a struct header and then its inputs. */
#include <err.h>
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/sum/kernels.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

enum {
    MAX_INPUTS = 32,
    GUARD_SIZE = 256,
    GUARD_BYTE = 0xa5,
};

struct header {
    uint32_t dtype, reduction, divisor, input_count, count;
    uint32_t misalignment;
    uint32_t output_index; /* an input, or `input_count` for a buffer of its own */
    uint16_t input_wire, output_wire;
    uint64_t seed, offset;
};

static sum_kernel *find_kernel(const char *name)
{
#ifdef EMULATE_AVX512
    if (strcmp(name, "avx512") == 0)
        return sum_avx512;
#endif
    const struct instruction_set *set = sum_instruction_sets;
    while (set->kernel && strcmp(set->name, name) != 0)
        set++;
    if (strcmp(set->name, name) != 0 || (set->present && !set->present()))
        errx(77, "this CPU has no %s", name);
    return set->kernel;
}

/* Flush to zero, and round the wrong way. */
static void spoil_floating_point_mode(void)
{
    fesetround(FE_UPWARD);
#if defined(__x86_64__)
    _mm_setcsr(_mm_getcsr() | 0x8040);
#elif defined(__aarch64__)
    __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
}

static void check_floating_point_mode_is_spoilt(void)
{
    volatile float tiny = 0x1p-126F;
    volatile float half = tiny / 2;
    if (fegetround() != FE_UPWARD || half != 0)
        errx(1, "the caller's floating-point mode was not restored");
}

static void check_guard(const unsigned char *guard, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        if (guard[i] != GUARD_BYTE)
            errx(1, "a byte outside the output was written");
    }
}

static void run_case(const struct header *header, const char *name)
{
    size_t bytes = wire_bytes(header->input_wire, header->dtype, header->count);
    size_t output_bytes = wire_bytes(header->output_wire, header->dtype, header->count);
    size_t pitch =
        GUARD_SIZE + header->misalignment + (bytes > output_bytes ? bytes : output_bytes);
    size_t size = (header->input_count + 1) * pitch + GUARD_SIZE;
    unsigned char *memory = malloc(size);
    if (!memory || header->input_count > MAX_INPUTS)
        errx(1, "the case is too large");
    memset(memory, GUARD_BYTE, size);

    const void *inputs[MAX_INPUTS];
    for (uint32_t i = 0; i < header->input_count; i++) {
        unsigned char *input = memory + (i + 1) * pitch - bytes;
        if (fread(input, 1, bytes, stdin) != bytes)
            errx(1, "the case is cut short");
        inputs[i] = input;
    }
    unsigned char *output = memory + (header->output_index + 1) * pitch - output_bytes;
    struct sum_task task = {output,
                            inputs,
                            header->input_count,
                            header->count,
                            header->dtype,
                            header->reduction,
                            header->divisor,
                            header->input_wire,
                            header->output_wire,
                            header->seed,
                            header->offset};
    if (strcmp(name, "best") == 0)
        sum_run(&task);
    else
        sum_run_with(find_kernel(name), &task);

    check_floating_point_mode_is_spoilt();
    check_guard(output - GUARD_SIZE, GUARD_SIZE);
    check_guard(output + output_bytes, GUARD_SIZE);
    fwrite(output, 1, output_bytes, stdout);
    free(memory);
}

int main(int argc, char **argv)
{
    if (argc != 2)
        errx(2, "usage: sum-filter best|scalar|avx2|avx512|neon");
    spoil_floating_point_mode();
    struct header header;
    while (fread(&header, sizeof header, 1, stdin) == 1)
        run_case(&header, argv[1]);
    return 0;
}
