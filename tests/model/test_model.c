/* What the model promises its callers, on the CPU back end. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/model/rig/trial.h"
#include "worker/apps/bert/model/backend.h"
#include "worker/apps/bert/model/ops/dropout.h"
#include "worker/apps/bert/model/ops/scalar.h"
#include "worker/apps/bert/model/ops/update.h"

static const struct bert_limits limits = {6, 21, 6, 1};

static void open_small(struct trial *trial)
{
    struct bert_config config = trial_config(16);
    trial_open(trial, (struct bert_backend_options){.device = BERT_DEVICE_CPU}, &config, &limits);
}

static int set_up(void **state)
{
    *state = malloc(sizeof(struct trial));
    open_small(*state);
    return 0;
}

static int tear_down(void **state)
{
    trial_close(*state);
    free(*state);
    return 0;
}

static void assert_same_plane(struct trial *a, struct trial *b, enum bert_plane plane)
{
    float *first = trial_read(a, plane);
    float *second = trial_read(b, plane);
    assert_memory_equal(first, second, a->value_count * sizeof(float));
    free(first);
    free(second);
}

/* ---- Gradients ---- */

static double loss_after_moving(struct trial *trial, const struct bert_parameter *parameter,
                                const float *weights, const float *direction, double distance)
{
    float *moved = malloc(parameter->count * sizeof *moved);
    for (uint64_t i = 0; i < parameter->count; i++)
        moved[i] = (float)(weights[i] + distance * direction[i]);
    ASSERT_OK(bert_model_write(trial->model, parameter->name, BERT_WEIGHTS, moved, parameter->count,
                               &error));
    free(moved);
    return trial_accumulate(trial, 0, true);
}

/* Along its gradient, the loss rises at the gradient's norm. */
static void test_gradients_match_finite_differences_with_dropout_on(void **state)
{
    struct trial *trial = *state;
    trial_accumulate(trial, 0, true);
    float *weights = trial_read(trial, BERT_WEIGHTS);
    float *gradients = trial_read(trial, BERT_GRADIENTS);
    uint64_t offset = 0;
    for (int i = 0; i < bert_model_parameter_count(trial->model); i++) {
        const struct bert_parameter *parameter = bert_model_parameter(trial->model, i);
        const float *gradient = gradients + offset;
        double squares = 0;
        for (uint64_t j = 0; j < parameter->count; j++)
            squares += (double)gradient[j] * gradient[j];
        double norm = sqrt(squares);
        double step = 0.01;
        double up = loss_after_moving(trial, parameter, weights + offset, gradient, step / norm);
        double down = loss_after_moving(trial, parameter, weights + offset, gradient, -step / norm);
        double slope = (up - down) / (2 * step);
        if (!(fabs(slope - norm) < 2e-3 * norm + 1e-6))
            fail_msg("%s: the slope is %g, but the gradient %g", parameter->name, slope, norm);
        trial_write(trial, BERT_WEIGHTS, weights);
        offset += parameter->count;
    }
    free(weights);
    free(gradients);
}

static void test_gradients_do_not_depend_on_how_samples_are_packed(void **state)
{
    struct trial *trial = *state;
    double whole_loss = trial_accumulate(trial, 5, true);
    float *whole = trial_read(trial, BERT_GRADIENTS);

    static const int parts[][2] = {{4, 2}, {0, 0}, {0, 1}, {1, 3}};
    double loss = 0;
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        trial_fill(trial, parts[i][0], parts[i][1]);
        loss += trial_accumulate(trial, 5, i == 0);
    }
    float *pieced = trial_read(trial, BERT_GRADIENTS);
    assert_true(fabs(loss - whole_loss) < 1e-6 * whole_loss);
    assert_true(relative_error(pieced, whole, trial->value_count) < 1e-5);
    free(whole);
    free(pieced);
}

struct handover {
    int count;
    float *copies[4];
    int fail_at;
};

static enum status copy_bucket(void *user, const struct bert_bucket *bucket, struct error *error)
{
    static const char *const names[] = {"embeddings", "layer.0", "layer.1", "heads"};
    struct handover *handover = user;
    assert_int_equal(bucket->index, 3 - handover->count);
    assert_string_equal(bucket->name, names[bucket->index]);
    if (++handover->count == handover->fail_at)
        return FAIL(error, STATUS_PEER, "a peer was lost");
    size_t bytes = bucket->count * sizeof(float);
    handover->copies[bucket->index] = memcpy(malloc(bytes), bucket->gradients, bytes);
    return STATUS_OK;
}

static void test_buckets_are_final_when_handed_out_even_for_an_empty_batch(void **state)
{
    struct trial *trial = *state;
    for (int sequences = 0; sequences <= 6; sequences += 6) {
        struct handover handover = {0};
        struct bert_pass pass = trial_pass(0, true);
        pass.bucket_ready = copy_bucket;
        pass.user = &handover;
        trial_fill(trial, 0, sequences);
        ASSERT_OK(bert_model_accumulate(trial->model, &trial->batch, &pass, &error));
        assert_int_equal(handover.count, bert_model_bucket_count(trial->model));
        for (int i = 0; i < handover.count; i++) {
            const struct bert_bucket *bucket = bert_model_bucket(trial->model, i);
            assert_memory_equal(handover.copies[i], bucket->gradients,
                                bucket->count * sizeof(float));
            free(handover.copies[i]);
        }
    }
}

static void test_buckets_hold_every_gradient(void **state)
{
    struct trial *trial = *state;
    trial_accumulate(trial, 0, true);
    for (int i = 0; i < bert_model_bucket_count(trial->model); i++) {
        const struct bert_bucket *bucket = bert_model_bucket(trial->model, i);
        memset(bucket->gradients, 0, bucket->count * sizeof(float));
    }
    assert_true(trial_update(trial, BERT_ADAMW).gradient_norm == 0);
}

static void test_a_failed_handover_ends_the_pass(void **state)
{
    struct trial *trial = *state;
    struct handover handover = {.fail_at = 1};
    struct bert_pass pass = trial_pass(0, true);
    pass.bucket_ready = copy_bucket;
    pass.user = &handover;
    ASSERT_REFUSED(bert_model_accumulate(trial->model, &trial->batch, &pass, &error), STATUS_PEER,
                   "a peer was lost");
    assert_int_equal(handover.count, 1);
}

/* ---- Dropout and other arithmetic ---- */

static void test_dropout_changes_with_step_and_sample_and_is_off_in_evaluation(void **state)
{
    struct trial *trial = *state;
    double loss = trial_accumulate(trial, 0, true);
    assert_true(trial_accumulate(trial, 0, true) == loss);
    assert_true(trial_accumulate(trial, 1, true) != loss);
    trial->batch.samples[0] = 1000;
    assert_true(trial_accumulate(trial, 0, true) != loss);

    struct trial plain;
    struct bert_config config = trial->config;
    struct bert_report report;
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0;
    trial_open(&plain, (struct bert_backend_options){.device = BERT_DEVICE_CPU}, &config, &limits);
    ASSERT_OK(bert_model_evaluate(trial->model, &trial->batch, &error));
    ASSERT_OK(bert_model_report(trial->model, &report, &error));
    assert_true(report.masked.count == trial->batch.masked_count && report.next.count == 4);
    assert_true(report.masked.loss / 1000 + report.next.loss / 100 ==
                trial_accumulate(&plain, 0, true));
    trial_close(&plain);
}

static void test_dropout_has_its_rate_and_neighbours_are_independent(void **state)
{
    (void)state;
    enum {
        SIDE = 1000
    };
    uint32_t keys[SIDE + 1];
    for (int token = 0; token <= SIDE; token++)
        keys[token] = (uint32_t)random_at(0, token);
    const struct dropout dropout = {keys, 0, DROPOUT_RESOLUTION / 10, 1};
    /* A value and itself, then the next column, its draw's other column, the next token and head.
     */
    static const int apart[][3] = {{0, 0, 0}, {0, 0, 1}, {0, 0, 8}, {1, 0, 0}, {0, 1, 0}};
    for (size_t i = 0; i < COUNT_OF(apart); i++) {
        double both = 0;
        for (int token = 0; token < SIDE; token++) {
            uint32_t here = dropout_row_key(&dropout, token, 0);
            uint32_t there = dropout_row_key(&dropout, token + apart[i][0], apart[i][1]);
            for (int column = 0; column < SIDE; column++)
                both += dropout_factor(&dropout, here, column) == 0 &&
                        dropout_factor(&dropout, there, column + apart[i][2]) == 0;
        }
        double expected = SIDE * SIDE * (i == 0 ? 0.1 : 0.01);
        assert_true(fabs(both - expected) < 4 * sqrt(expected));
    }
}

static void test_exp_and_gelu_match_the_c_library(void **state)
{
    (void)state;
    for (int i = -60000; i <= 60000; i++) {
        double x = (float)i / 1024;
        double below = 0.5 * erfc(-x / sqrt(2));
        assert_true(fabs(scalar_exp((float)x) / exp(x) - 1) < 3e-7);
        assert_true(fabs(gelu((float)x) - x * below) <= 4e-7 * fabs(x));
        assert_true(fabs(gelu_slope((float)x) - below - x * exp(-x * x / 2) / sqrt(2 * M_PI)) <
                    5e-7);
    }
    assert_true(scalar_exp(-INFINITY) == 0 && isnan(scalar_exp(NAN)) && isnan(gelu(NAN)));
}

static void test_tanh_gelu_matches_its_formula(void **state)
{
    (void)state;
    for (int i = -60000; i <= 60000; i++) {
        double x = (float)i / 1024, root = sqrt(2 / M_PI);
        double t = tanh(root * (x + 0.044715 * x * x * x));
        double slope = (1 + t + x * (1 - t * t) * root * (1 + 3 * 0.044715 * x * x)) / 2;
        assert_true(fabs(tanh_gelu((float)x) - x * (1 + t) / 2) <= 4e-7 * fabs(x));
        assert_true(fabs(tanh_gelu_slope((float)x) - slope) < 5e-7);
    }
    assert_true(tanh_gelu(1e15F) == 1e15F && tanh_gelu_slope(-1e15F) == 0 && isnan(tanh_gelu(NAN)));
}

static void test_first_weights_have_the_configured_spread_and_follow_the_seed(void **state)
{
    struct trial *trial = *state;
    const char *name = "bert.embeddings.position_embeddings.weight";
    enum {
        COUNT = 160 * 16
    };
    float values[COUNT];
    float others[COUNT];
    ASSERT_OK(bert_model_read(trial->model, name, BERT_WEIGHTS, values, COUNT, &error));
    double sum = 0;
    double squares = 0;
    for (int i = 0; i < COUNT; i++) {
        sum += values[i];
        squares += values[i] * values[i];
    }
    assert_true(fabs(sum / COUNT) < 0.06 * trial->config.initializer_range);
    assert_true(fabs(sqrt(squares / COUNT) / trial->config.initializer_range - 1) < 0.05);

    ASSERT_OK(bert_model_initialize(trial->model, 8, &error));
    ASSERT_OK(bert_model_read(trial->model, name, BERT_WEIGHTS, others, COUNT, &error));
    assert_true(relative_error(others, values, COUNT) > 1);
}

static void test_bert_base_has_the_known_flops(void **state)
{
    (void)state;
    struct bert_config config = bert_config_of_size(BERT_BASE, 30522);
    struct bert_batch batch = {.sequence_count = 1, .offsets = (int32_t[]){0, 128}};
    /* 84,934,656 weights in the encoder's matrices; 12 layers' scores and mixing; the pooler. */
    double forward = 2.0 * 84934656 * 128 + 12 * 4.0 * 128 * 128 * 768 + 2.0 * 768 * 770;
    assert_true(bert_batch_flops(&batch, &config) == 3 * forward);
}

/* ---- The optimizer ---- */

static void test_a_restored_model_continues_with_the_same_bits(void **state)
{
    struct trial *trial = *state;
    struct trial resumed;
    open_small(&resumed);
    double first_loss = trial_accumulate(trial, 0, true);
    struct bert_report report = trial_update(trial, BERT_LAMB);
    for (int plane = 0; plane < BERT_PLANE_COUNT; plane++) {
        float *values = trial_read(trial, plane);
        trial_write(&resumed, plane, values);
        free(values);
    }
    ASSERT_OK(bert_model_restore(resumed.model, &report.optimizer, &error));
    for (int step = 1; step < 20; step++) {
        assert_true(trial_accumulate(trial, step, true) == trial_accumulate(&resumed, step, true));
        trial_update(trial, BERT_LAMB);
        trial_update(&resumed, BERT_LAMB);
    }
    assert_same_plane(trial, &resumed, BERT_WEIGHTS);
    assert_true(trial_accumulate(trial, 0, true) < 0.95 * first_loss);
    trial_close(&resumed);
}

static void test_a_gradient_that_is_not_finite_skips_the_update(void **state)
{
    struct trial *trial = *state;
    struct trial untouched;
    open_small(&untouched);
    const float poisons[] = {INFINITY, NAN};
    for (size_t i = 0; i < COUNT_OF(poisons); i++) {
        trial_accumulate(trial, 0, true);
        bert_model_bucket(trial->model, 2)->gradients[5] = poisons[i];
        struct bert_report report = trial_update(trial, BERT_ADAMW);
        assert_true(report.skipped && report.optimizer.updates == 0);
        assert_same_plane(trial, &untouched, BERT_WEIGHTS);
        assert_same_plane(trial, &untouched, BERT_SECOND_MOMENTS);
    }
    trial_accumulate(trial, 0, true);
    assert_false(trial_update(trial, BERT_ADAMW).skipped);
    trial_close(&untouched);
}

static struct bert_report update_by_buckets(struct trial *trial, const struct bert_update *update)
{
    struct bert_report report;
    for (int i = 0; i < bert_model_bucket_count(trial->model); i++)
        ASSERT_OK(bert_model_update_bucket(trial->model, update, i, &error));
    ASSERT_OK(bert_model_report(trial->model, &report, &error));
    return report;
}

static void test_an_update_by_buckets_stops_at_a_gradient_that_is_not_finite(void **state)
{
    struct trial *trial = *state;
    const struct bert_update update = {BERT_ADAMW, .learning_rate = 1e-3, .epsilon = 1e-6};
    for (int poisoned = 0; poisoned < 3; poisoned += 2) {
        trial_accumulate(trial, 0, true);
        bert_model_bucket(trial->model, poisoned)->gradients[5] = NAN;
        float *before = trial_read(trial, BERT_WEIGHTS);
        assert_true(update_by_buckets(trial, &update).skipped);
        float *after = trial_read(trial, BERT_WEIGHTS);
        uint64_t half = trial->value_count / 2, heads = trial->value_count - 32;
        assert_int_equal(distance(after, before, half) > 0, poisoned > 0);
        assert_true(distance(after + heads, before + heads, 32) == 0);
        assert_true(isfinite(distance(after, NULL, trial->value_count)));
        free(before);
        free(after);
    }
}

static void test_the_loss_scale_halves_on_overflow_and_doubles_when_calm(void **state)
{
    (void)state;
    struct bert_optimizer_state optimizer = {.loss_scale = 2, .clean_steps = 1000};
    adapt_loss_scale(&optimizer, true);
    adapt_loss_scale(&optimizer, true);
    for (int step = 0; step < LOSS_SCALE_GROWTH_STEPS; step++) {
        assert_true(optimizer.loss_scale == 1);
        adapt_loss_scale(&optimizer, false);
    }
    assert_true(optimizer.loss_scale == 2);
}

/* ---- Refusals ---- */

static void test_a_bad_batch_is_refused(void **state)
{
    struct trial *trial = *state;
    struct bert_batch *batch = &trial->batch;
    const struct {
        int32_t *field;
        int32_t value;
        const char *text;
    } mistakes[] = {
        {&batch->sequence_count, 7, "sequence count of 7"},
        {&batch->offsets[0], 1, "first offset of 1"},
        {&batch->offsets[1], 22, "length 22"},
        {&batch->offsets[1], 0, "length 0"},
        {&batch->next_labels[1], 2, "next-sentence label 2"},
        {&batch->tokens[3], 75, "token id 75"},
        {&batch->types[3], -1, "token type -1"},
        {&batch->masked_count, 37, "masked count of 37"},
        {&batch->masked_positions[1], batch->masked_positions[0], "masked position"},
        {&batch->masked_labels[0], -1, "label -1"},
    };
    for (size_t i = 0; i < COUNT_OF(mistakes); i++) {
        int32_t right = *mistakes[i].field;
        *mistakes[i].field = mistakes[i].value;
        ASSERT_REFUSED(bert_model_evaluate(trial->model, batch, &error), STATUS_ARGUMENT,
                       mistakes[i].text);
        *mistakes[i].field = right;
    }
    struct bert_pass pass = {.masked_total = 1, .next_total = 100};
    ASSERT_REFUSED(bert_model_accumulate(trial->model, batch, &pass, &error), STATUS_ARGUMENT,
                   "its whole step only 1");
}

static void test_bad_shapes_names_and_options_are_refused(void **state)
{
    struct trial *trial = *state;
    struct bert_model *model;
    struct bert_config config = trial->config;
    struct bert_limits too_long = {1, 161, 1, 1};
    ASSERT_REFUSED(bert_model_create(trial->backend, &config, &too_long, &model, &error),
                   STATUS_ARGUMENT, "from 1 to 160");
    config.num_attention_heads = 3;
    ASSERT_REFUSED(bert_config_check(&config, &error), STATUS_ARGUMENT, "num_attention_heads (3)");
    config.hidden_dropout_prob = NAN;
    ASSERT_REFUSED(bert_config_check(&config, &error), STATUS_ARGUMENT, "hidden_dropout_prob");

    float value;
    ASSERT_REFUSED(bert_model_read(trial->model, "bias", BERT_WEIGHTS, &value, 1, &error),
                   STATUS_ARGUMENT, "no parameter called \"bias\"");
    ASSERT_REFUSED(
        bert_model_read(trial->model, "cls.predictions.bias", BERT_WEIGHTS, &value, 1, &error),
        STATUS_ARGUMENT, "75 values, not 1");
    ASSERT_REFUSED(bert_model_update(trial->model, &(struct bert_update){0}, &error),
                   STATUS_ARGUMENT, "epsilon");
    ASSERT_REFUSED(bert_model_restore(trial->model, &(struct bert_optimizer_state){0}, &error),
                   STATUS_ARGUMENT, "loss scale");

    struct bert_backend *backend;
    struct bert_backend_options half = {BERT_DEVICE_CPU, .precision = BERT_PRECISION_BF16};
    ASSERT_REFUSED(bert_backend_open(&half, &backend, &error), STATUS_UNSUPPORTED, "needs a GPU");
}

static void test_a_batch_too_large_names_the_largest_that_fits(void **state)
{
    (void)state;
    struct bert_config config = bert_config_of_size(BERT_TINY, 4096);
    struct bert_limits huge = {32768, 512, 80, 1};
    struct bert_backend_options crowded = {BERT_DEVICE_CPU, .memory_bytes = 256 * MIB};
    struct bert_backend *backend;
    struct bert_model *model;
    struct error refusal;
    ASSERT_OK(bert_backend_open(&crowded, &backend, &error));
    assert_int_equal(bert_model_create(backend, &config, &huge, &model, &refusal), STATUS_MEMORY);
    const char *remedy = strstr(refusal.message, ": a micro-batch of ");
    assert_non_null(remedy);

    huge.sequences = (int)strtol(remedy + strlen(": a micro-batch of "), NULL, 10);
    ASSERT_OK(bert_model_create(backend, &config, &huge, &model, &error));
    bert_model_destroy(model);
    huge.sequences++;
    ASSERT_REFUSED(bert_model_create(backend, &config, &huge, &model, &error), STATUS_MEMORY,
                   "would fit");
    bert_backend_close(backend);
}

#define TRIAL(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TRIAL(test_gradients_match_finite_differences_with_dropout_on),
        TRIAL(test_gradients_do_not_depend_on_how_samples_are_packed),
        TRIAL(test_buckets_are_final_when_handed_out_even_for_an_empty_batch),
        TRIAL(test_buckets_hold_every_gradient),
        TRIAL(test_a_failed_handover_ends_the_pass),
        TRIAL(test_dropout_changes_with_step_and_sample_and_is_off_in_evaluation),
        cmocka_unit_test(test_dropout_has_its_rate_and_neighbours_are_independent),
        cmocka_unit_test(test_exp_and_gelu_match_the_c_library),
        cmocka_unit_test(test_tanh_gelu_matches_its_formula),
        TRIAL(test_first_weights_have_the_configured_spread_and_follow_the_seed),
        cmocka_unit_test(test_bert_base_has_the_known_flops),
        TRIAL(test_a_restored_model_continues_with_the_same_bits),
        TRIAL(test_a_gradient_that_is_not_finite_skips_the_update),
        TRIAL(test_an_update_by_buckets_stops_at_a_gradient_that_is_not_finite),
        cmocka_unit_test(test_the_loss_scale_halves_on_overflow_and_doubles_when_calm),
        TRIAL(test_a_bad_batch_is_refused),
        TRIAL(test_bad_shapes_names_and_options_are_refused),
        cmocka_unit_test(test_a_batch_too_large_names_the_largest_that_fits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
