/* The CUDA back end against the CPU back end: every operation, then whole models. It takes whatever
 * module it finds, so the same program serves the shim and a real GPU. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/cli.h"
#include "tests/model/cuda/scenarios.h"
#include "tests/model/rig/files.h"
#include "worker/apps/bert/model/backend.h"

struct subject {
    struct bert_backend *cpu, *gpu;
    bool large;
    bool uses_graphs, fuses_gelu; /* the GPU's models do */
    const struct operation *operation;
};

static void test_operation_matches_the_cpu(void **state)
{
    const struct subject *subject = *state;
    const struct operation *operation = subject->operation;
    double worst = 0;
    for (size_t i = 0; i < COUNT_OF(operation->shapes) && operation->shapes[i][0]; i++)
        worst = fmax(worst, bench_compare(subject->cpu, subject->gpu, operation->play,
                                          operation->shapes[i]));
    if (subject->large)
        worst = fmax(worst, bench_compare(subject->cpu, subject->gpu, operation->play,
                                          operation->large_shape));
    print_message("the largest error is %.2f of the tolerance\n", worst);
}

static void open_trial(struct trial *trial, const struct subject *subject,
                       const struct bert_backend *like)
{
    struct bert_config config = trial_config(subject->large ? 512 : 64);
    config.num_attention_heads = config.hidden_size / 64;
    struct bert_limits limits = {3, 40, 10, 1};
    if (subject->large)
        limits = (struct bert_limits){24, 150, 30, 1};
    config.hidden_act = subject->fuses_gelu ? BERT_GELU_TANH : BERT_GELU_ERF;
    struct bert_backend_options options = {
        .device = like->device,
        .precision = like->precision,
        .uses_graphs = like == subject->gpu && subject->uses_graphs,
        .fuses_gelu = like == subject->gpu && subject->fuses_gelu,
    };
    trial_open(trial, options, &config, &limits);
}

/* Some gradients are sums whose terms cancel, so each parameter is allowed a little of the whole.
 */
static void assert_gradients_close(struct trial *gpu, struct trial *cpu, float loss_scale,
                                   double tolerance)
{
    float *actual = trial_read(gpu, BERT_GRADIENTS);
    float *expected = trial_read(cpu, BERT_GRADIENTS);
    for (uint64_t i = 0; i < gpu->value_count; i++)
        actual[i] /= loss_scale;
    double whole = distance(expected, NULL, cpu->value_count);
    uint64_t offset = 0;
    for (int i = 0; i < bert_model_parameter_count(cpu->model); i++) {
        const struct bert_parameter *parameter = bert_model_parameter(cpu->model, i);
        double error = distance(actual + offset, expected + offset, parameter->count);
        double size = distance(expected + offset, NULL, parameter->count);
        if (!(error < tolerance * (size + 0.01 * whole)))
            fail_msg("the gradient of %s is off by %g of %g", parameter->name, error, size);
        offset += parameter->count;
    }
    print_message("the gradients are off by %.2g\n", relative_error(actual, expected, offset));
    free(actual);
    free(expected);
}

static void test_model_follows_the_cpu_with_dropout_on(void **state)
{
    static const double tolerances[] = {
        [BERT_PRECISION_FP32] = 1e-4, [BERT_PRECISION_BF16] = 8e-2, [BERT_PRECISION_FP16] = 1e-2};
    const struct subject *subject = *state;
    double tolerance = tolerances[subject->gpu->precision];
    struct trial cpu, gpu;
    open_trial(&cpu, subject, subject->cpu);
    open_trial(&gpu, subject, subject->gpu);
    for (int step = 0; step < 3; step++) {
        for (int part = 0; part < 2; part++) {
            int first = (2 * step + part) * cpu.limits.sequences;
            trial_fill(&cpu, first, cpu.limits.sequences - part);
            trial_fill(&gpu, first, cpu.limits.sequences - part);
            double expected = trial_accumulate(&cpu, step, part == 0);
            double actual = trial_accumulate(&gpu, step, part == 0);
            assert_true(fabs(actual / expected - 1) < tolerance / 4);
        }
        enum bert_optimizer optimizer = step % 2 ? BERT_LAMB : BERT_ADAMW;
        struct bert_report expected = trial_update(&cpu, optimizer);
        struct bert_report actual = trial_update(&gpu, optimizer);
        assert_false(actual.skipped);
        assert_true(fabsf(actual.gradient_norm / expected.gradient_norm - 1) < tolerance);
        if (step == 0)
            assert_gradients_close(&gpu, &cpu, actual.optimizer.loss_scale, tolerance);
    }
    trial_close(&cpu);
    trial_close(&gpu);
}

static void test_two_runs_give_the_same_bits(void **state)
{
    const struct subject *subject = *state;
    struct trial trial;
    float *weights[2];
    for (int run = 0; run < 2; run++) {
        open_trial(&trial, subject, subject->gpu);
        for (int step = 0; step < (subject->large ? 20 : 1); step++) {
            trial_accumulate(&trial, step, true);
            trial_update(&trial, BERT_LAMB);
        }
        weights[run] = trial_read(&trial, BERT_WEIGHTS);
        trial_close(&trial);
    }
    assert_memory_equal(weights[0], weights[1], trial.value_count * sizeof(float));
    free(weights[0]);
    free(weights[1]);
}

static int graphs_refused;

static void start_no_graph(struct bert_backend *backend)
{
    (void)backend;
}

static void *finish_no_graph(struct bert_backend *backend)
{
    (void)backend;
    graphs_refused++;
    return NULL;
}

/* Each step has other samples, dropout and weights, and takes turns at the optimizers. The second
 * run pads its batches alike, but its operations run as they are called. */
static void test_graphs_give_the_bits_of_their_operations(void **state)
{
    const struct subject *subject = *state;
    struct trial trial;
    float *weights[2];
    graphs_refused = 0;
    for (int run = 0; run < 2; run++) {
        open_trial(&trial, subject, subject->gpu);
        struct bert_ops direct = *trial.backend->ops;
        direct.start_graph = start_no_graph;
        direct.finish_graph = finish_no_graph;
        if (run == 1)
            trial.backend->ops = &direct;
        for (int step = 0; step < (subject->large ? 40 : 3); step++) {
            trial_fill(&trial, step + 1, subject->large ? trial.limits.sequences : 1);
            trial_accumulate(&trial, step, true);
            assert_false(trial_update(&trial, step % 2 ? BERT_LAMB : BERT_ADAMW).skipped);
        }
        weights[run] = trial_read(&trial, BERT_WEIGHTS);
        trial_close(&trial);
    }
    assert_true(graphs_refused >= 2 * 2 * trial.config.num_hidden_layers);
    assert_memory_equal(weights[0], weights[1], trial.value_count * sizeof(float));
    free(weights[0]);
    free(weights[1]);
}

static void test_a_step_that_is_rolled_back_repeats_with_the_same_bits(void **state)
{
    const struct subject *subject = *state;
    struct trial trial;
    float *weights[2];
    open_trial(&trial, subject, subject->gpu);
    trial_fill(&trial, 1, 1);
    ASSERT_OK(
        bert_model_restore(trial.model, &(struct bert_optimizer_state){.loss_scale = 1}, &error));
    ASSERT_OK(bert_model_back_up(trial.model, &error));
    for (int run = 0; run < 2; run++) {
        trial_accumulate(&trial, 0, true);
        assert_int_equal(trial_update(&trial, BERT_ADAMW).optimizer.updates, 1);
        weights[run] = trial_read(&trial, BERT_WEIGHTS);
        ASSERT_OK(bert_model_roll_back(trial.model, &error));
    }
    assert_memory_equal(weights[0], weights[1], trial.value_count * sizeof(float));
    free(weights[0]);
    free(weights[1]);
    trial_close(&trial);
}

static void test_overflow_skips_steps_until_the_loss_scale_fits(void **state)
{
    const struct subject *subject = *state;
    struct trial trial;
    open_trial(&trial, subject, subject->gpu);
    trial_fill(&trial, 1, 1);
    struct bert_optimizer_state too_high = {.loss_scale = LOSS_SCALE_MAX};
    ASSERT_OK(bert_model_restore(trial.model, &too_high, &error));
    float *before = trial_read(&trial, BERT_WEIGHTS);
    struct bert_report report;
    int skips = 0;
    for (;; skips++) {
        trial_accumulate(&trial, 0, true);
        report = trial_update(&trial, skips % 2 ? BERT_ADAMW : BERT_LAMB);
        float *after = trial_read(&trial, BERT_WEIGHTS);
        double moved = relative_error(after, before, trial.value_count);
        free(after);
        assert_true(report.skipped ? moved == 0 && skips < 12 : moved > 0 && moved < 0.1);
        if (!report.skipped)
            break;
    }
    bool scales = subject->gpu->precision == BERT_PRECISION_FP16;
    assert_int_equal(skips > 0, scales);
    assert_true(report.optimizer.loss_scale == (scales ? ldexpf(LOSS_SCALE_MAX, -skips) : 1));
    assert_int_equal(report.optimizer.updates, 1);
    free(before);
    trial_close(&trial);
}

static int test_precision(struct subject common)
{
    enum {
        MAX_TESTS = 32
    };
    struct subject subjects[MAX_TESTS];
    struct CMUnitTest tests[MAX_TESTS] = {
        cmocka_unit_test_prestate(test_model_follows_the_cpu_with_dropout_on, &common),
        cmocka_unit_test_prestate(test_two_runs_give_the_same_bits, &common),
        cmocka_unit_test_prestate(test_overflow_skips_steps_until_the_loss_scale_fits, &common),
        cmocka_unit_test_prestate(test_a_step_that_is_rolled_back_repeats_with_the_same_bits,
                                  &common),
    };
    int count = 4;
    if (common.uses_graphs)
        tests[count++] = (struct CMUnitTest)cmocka_unit_test_prestate(
            test_graphs_give_the_bits_of_their_operations, &common);
    for (int i = 0; i < operation_count; i++) {
        subjects[i] = common;
        subjects[i].operation = &operations[i];
        if (common.fuses_gelu || operations[i].play != play_fused_gelu)
            tests[count++] = (struct CMUnitTest){operations[i].name, test_operation_matches_the_cpu,
                                                 .initial_state = &subjects[i]};
    }
    print_message("%s\n", common.gpu->description);
    return _cmocka_run_group_tests(common.gpu->description, tests, count, NULL, NULL);
}

int main(int argc, char **argv)
{
    int only = BERT_PRECISION_AUTO;
    const char *pattern = "*";
    struct subject subject = {0};
    const struct cli_option options[] = {
        {"precision", CLI_CHOICE, &only, "NAME", "test only this one; auto tests all",
         .choices = bert_precision_names},
        {"large", CLI_FLAG, &subject.large, .help = "add sizes that fill a real GPU"},
        {"cuda-graphs", CLI_FLAG, &subject.uses_graphs, .help = "as in gradsum-bert train"},
        {"fused-gelu", CLI_FLAG, &subject.fuses_gelu, .help = "likewise, with GELU's tanh form"},
        {"only", CLI_TEXT, &pattern, "PATTERN", .help = "run only the tests so named"},
        {0},
    };
    const struct cli_command command = {
        .name = "test-bert-cuda",
        .usage = "[OPTION...]",
        .summary = "Compares the CUDA back end with the CPU back end.",
        .example = "compute-sanitizer --error-exitcode 1 test-bert-cuda",
        .options = options,
    };
    cli_parse(&command, argc, argv);
    cmocka_set_test_filter(pattern);

    struct error error;
    struct bert_backend_options on_cpu = {.device = BERT_DEVICE_CPU};
    struct bert_backend_options on_gpu = {.device = BERT_DEVICE_CUDA};
    must(bert_backend_open(&on_cpu, &subject.cpu, &error), &error);
    must(bert_backend_open(&on_gpu, &subject.gpu, &error), &error);
    bool has_bf16 = subject.gpu->precision == BERT_PRECISION_BF16;
    bert_backend_close(subject.gpu);

    int failures = 0;
    for (int precision = BERT_PRECISION_FP32; precision <= BERT_PRECISION_FP16; precision++) {
        if (only ? precision != only : precision == BERT_PRECISION_BF16 && !has_bf16)
            continue;
        on_gpu.precision = precision;
        must(bert_backend_open(&on_gpu, &subject.gpu, &error), &error);
        failures += test_precision(subject);
        bert_backend_close(subject.gpu);
    }
    bert_backend_close(subject.cpu);
    return failures > 0;
}
