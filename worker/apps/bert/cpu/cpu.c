#include "worker/apps/bert/cpu/cpu.h"

#include <cblas.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/resources.h"
#include "worker/apps/bert/cpu/memory.h"
#include "worker/apps/bert/cpu/operations.h"

/* For the rest of the process, such as a parameter on its way to a file. */
#define HEADROOM_BYTES GIB

struct cpu_backend {
    struct bert_backend public;
    int threads;
    uint64_t memory_bytes;
    struct multiplier multiplier;
    double stamps[2];
};

static void cpu_close(struct bert_backend *backend)
{
    struct cpu_backend *cpu = CONTAINER_OF(backend, struct cpu_backend, public);
    multiplier_free(&cpu->multiplier);
    free(cpu);
}

static enum status cpu_check(struct bert_backend *backend, struct error *error)
{
    (void)backend;
    (void)error;
    return STATUS_OK;
}

static void cpu_stamp(struct bert_backend *backend, int which)
{
    CONTAINER_OF(backend, struct cpu_backend, public)->stamps[which] = clock_now();
}

static double cpu_between_stamps(struct bert_backend *backend)
{
    const struct cpu_backend *cpu = CONTAINER_OF(backend, struct cpu_backend, public);
    return cpu->stamps[1] - cpu->stamps[0];
}

/* Linux grants nearly any allocation and kills later, so hold each rank to its share. */
static uint64_t cpu_available_bytes(struct bert_backend *backend)
{
    const struct cpu_backend *cpu = CONTAINER_OF(backend, struct cpu_backend, public);
    return cpu->memory_bytes - min_u64(cpu->memory_bytes / 8, HEADROOM_BYTES);
}

static void *cpu_allocate(struct bert_backend *backend, uint64_t bytes)
{
    (void)backend;
    return memory_allocate(bytes);
}

static void cpu_release(struct bert_backend *backend, void *memory)
{
    (void)backend;
    free(memory);
}

static void cpu_zero(struct bert_backend *backend, void *memory, uint64_t bytes)
{
    (void)backend;
    memset(memory, 0, bytes);
}

static void cpu_copy(struct bert_backend *backend, void *to, const void *from, uint64_t bytes)
{
    (void)backend;
    memcpy(to, from, bytes);
}

static enum status cpu_download(struct bert_backend *backend, void *host, const void *memory,
                                uint64_t bytes, struct error *error)
{
    memcpy(host, memory, bytes);
    return cpu_check(backend, error);
}

static void cpu_narrow(struct bert_backend *backend, void *to, const float *from, uint64_t count)
{
    if (to != from)
        cpu_copy(backend, to, from, count * sizeof *from);
}

const struct multiplier *cpu_multiplier(struct bert_backend *backend)
{
    return &CONTAINER_OF(backend, struct cpu_backend, public)->multiplier;
}

static void cpu_matmul(struct bert_backend *backend, const struct matmul_op *op)
{
    const struct cpu_backend *cpu = CONTAINER_OF(backend, struct cpu_backend, public);
    const struct product product = {
        .m = op->m,
        .n = op->n,
        .k = op->k,
        .a = {op->a, op->transpose_a ? op->m : op->k, op->transpose_a},
        .b = {op->b, op->transpose_b ? op->k : op->n, op->transpose_b},
        .factor = 1,
        .c = op->c,
        .c_stride = op->n,
        .addend = op->accumulate ? op->c : op->bias,
        .addend_stride = op->accumulate ? op->n : 0,
    };
    if (cpu->threads > 1)
        product_run_with_openblas(&product);
    else
        product_run(&cpu->multiplier, &product);
}

static const struct bert_ops cpu_ops = {
    .close = cpu_close,
    .check = cpu_check,
    .stamp = cpu_stamp,
    .between_stamps = cpu_between_stamps,
    .available_bytes = cpu_available_bytes,
    .allocate = cpu_allocate,
    .release = cpu_release,
    .zero = cpu_zero,
    .copy = cpu_copy,
    .upload = cpu_copy,
    .download = cpu_download,
    .narrow = cpu_narrow,
    .matmul = cpu_matmul,
    .add_column_sums = cpu_add_column_sums,
    .pick_rows = cpu_pick_rows,
    .pick_rows_backward = cpu_pick_rows_backward,
    .embed = cpu_embed,
    .embed_backward = cpu_embed_backward,
    .dropout = cpu_dropout,
    .norm = cpu_norm,
    .norm_backward = cpu_norm_backward,
    .activation = cpu_activation,
    .activation_backward = cpu_activation_backward,
    .attention = cpu_attention,
    .attention_backward = cpu_attention_backward,
    .cross_entropy = cpu_cross_entropy,
    .plan_update = cpu_plan_update,
    .update = cpu_update,
};

static int choose_threads(int cores)
{
    if (!getenv("OPENBLAS_NUM_THREADS"))
        openblas_set_num_threads(cores);
    return openblas_get_num_threads();
}

enum status cpu_backend_open(const struct bert_backend_options *options,
                             struct bert_backend **backend, struct error *error)
{
    if (options->precision != BERT_PRECISION_AUTO && options->precision != BERT_PRECISION_FP32)
        return FAIL(error, STATUS_UNSUPPORTED, "%s needs a GPU; the CPU computes in fp32",
                    bert_precision_names[options->precision]);
    if (options->uses_graphs || options->fuses_gelu)
        return FAIL(error, STATUS_UNSUPPORTED, "%s needs a GPU",
                    options->uses_graphs ? "--cuda-graphs" : "--fused-gelu");
    struct cpu_backend *cpu = calloc(1, sizeof *cpu);
    if (!cpu)
        return FAIL_MEMORY(error, "the CPU back end");
    if (multiplier_init(&cpu->multiplier, product_best_method(), error) != STATUS_OK) {
        free(cpu);
        return error->status;
    }
    cpu->memory_bytes = options->memory_bytes ? options->memory_bytes : usable_memory();
    cpu->public.ops = &cpu_ops;
    cpu->public.device = BERT_DEVICE_CPU;
    cpu->public.precision = BERT_PRECISION_FP32;
    cpu->threads = choose_threads(options->cores ? options->cores : usable_cores());
    snprintf(cpu->public.description, sizeof cpu->public.description, "the CPU (%d thread%s)",
             cpu->threads, cpu->threads == 1 ? "" : "s");
    *backend = &cpu->public;
    return STATUS_OK;
}
