#include "tests/model/cuda/scenarios.h"

#include <stdlib.h>

#define MAX_ROWS 4096

static const int32_t *indices(struct bench *bench, const int32_t *values, int count)
{
    return bench_copy(bench, "indices", BUFFER_OPAQUE, values, count * sizeof *values);
}

/* Rows, inputs and outputs of a linear layer: its forward product, and both gradients. */
static void play_matmul(struct bench *bench, const int *shape)
{
    int rows = shape[0], in = shape[1], out = shape[2];
    const void *x = bench_matrix(bench, "x", rows * in, 1);
    const void *w = bench_matrix(bench, "w", out * in, 1);
    const void *dy = bench_matrix(bench, "dy", rows * out, 1);
    const void *bias = bench_matrix(bench, "bias", out, 4);
    void *y = bench_matrix(bench, "y", rows * out, UNSET);
    void *biased = bench_matrix(bench, "y with bias", rows * out, UNSET);
    void *dx = bench_matrix(bench, "dx", rows * in, UNSET);
    void *dx_sum = bench_matrix(bench, "dx, accumulated", rows * in, 4);
    float *dw = bench_floats(bench, "dw", out * in, 4);
    const struct matmul_op products[] = {
        {rows, out, in, x, w, .transpose_b = true, .c = y},
        {rows, out, in, x, w, .transpose_b = true, .c = biased, .bias = bias},
        {rows, in, out, dy, w, .c = dx},
        {rows, in, out, dy, w, .c = dx_sum, .accumulate = true},
        {out, in, rows, dy, x, .transpose_a = true, .c = dw, .c_is_fp32 = true, .accumulate = true},
    };
    for (size_t i = 0; i < COUNT_OF(products); i++)
        bench->ops->matmul(bench->backend, &products[i]);
}

/* Likewise, with both GELU epilogues. The CPU has none, and takes their steps one at a time. */
void play_fused_gelu(struct bench *bench, const int *shape)
{
    int rows = shape[0], in = shape[1], out = shape[2];
    struct matmul_op forward = {rows, out, in, .transpose_b = true, .epilogue = EPILOGUE_GELU};
    struct matmul_op backward = {rows, out, in, .epilogue = EPILOGUE_GELU_SLOPE};
    forward.a = bench_matrix(bench, "x", rows * in, 1);
    forward.b = bench_matrix(bench, "w", out * in, 0.25F);
    forward.bias = bench_matrix(bench, "bias", out, 2);
    forward.gelu_input = bench_matrix(bench, "GELU's input", rows * out, UNSET);
    forward.c = bench_matrix(bench, "GELU's output", rows * out, UNSET);
    backward.a = bench_matrix(bench, "the next layer's gradient", rows * in, 1);
    backward.b = bench_matrix(bench, "the next layer's w", in * out, 0.25F);
    backward.gelu_input = forward.gelu_input;
    backward.c = bench_matrix(bench, "gradient", rows * out, UNSET);
    backward.column_sums = bench_matrix(bench, "bias gradient", out, UNSET);
    float *zeros = bench_floats(bench, "zeros", out, UNSET);
    bench->ops->zero(bench->backend, zeros, out * sizeof *zeros);
    if (bench->backend->device == BERT_DEVICE_CUDA) {
        bench->ops->matmul(bench->backend, &forward);
        bench->ops->matmul(bench->backend, &backward);
        return;
    }
    struct activation_op gelu = {ACTIVATION_TANH_GELU, rows,  out,
                                 forward.gelu_input,   zeros, forward.c};
    forward.c = forward.gelu_input;
    forward.epilogue = backward.epilogue = EPILOGUE_NONE;
    bench->ops->matmul(bench->backend, &forward);
    bench->ops->activation(bench->backend, &gelu);
    bench->ops->matmul(bench->backend, &backward);
    bench->ops->zero(bench->backend, backward.column_sums, out * sizeof(float));
    bench->ops->activation_backward(bench->backend, &gelu, backward.c, backward.column_sums);
}

/* This and most that follow take rows and width. */
static void play_narrow_and_zero(struct bench *bench, const int *shape)
{
    int count = shape[0] * shape[1];
    void *narrowed = bench_matrix(bench, "narrowed", count, UNSET);
    float *values = bench_floats(bench, "values", count, 2);
    bench->ops->narrow(bench->backend, narrowed, values, count);
    bench->ops->zero(bench->backend, values + 1, (count - 2) * sizeof *values);
}

static void play_column_sums(struct bench *bench, const int *shape)
{
    float *sums = bench_floats(bench, "sums", shape[1], 1);
    const void *matrix = bench_matrix(bench, "matrix", shape[0] * shape[1], 1);
    bench->ops->add_column_sums(bench->backend, sums, matrix, shape[0], shape[1]);
}

static void play_pick_rows(struct bench *bench, const int *shape)
{
    int rows = shape[0], width = shape[1];
    int32_t chosen[MAX_ROWS];
    for (int row = 0; row < rows; row++)
        chosen[row] = 3 * row + (int)random_below(random_at(2, row), 3);
    const int32_t *list = indices(bench, chosen, rows);
    void *all = bench_matrix(bench, "all", 3 * rows * width, 1);
    void *picked = bench_matrix(bench, "picked", rows * width, UNSET);
    const void *gradient = bench_matrix(bench, "gradient", rows * width, 1);
    bench->ops->pick_rows(bench->backend, picked, all, list, rows, width);
    bench->ops->pick_rows_backward(bench->backend, gradient, all, list, rows, width);
}

static void play_embed(struct bench *bench, const int *shape)
{
    enum {
        IDS = 9
    };
    int rows = shape[0], width = shape[1];
    struct embed_op op = {rows, width, .output = bench_matrix(bench, "sum", rows * width, UNSET)};
    int32_t ids[MAX_ROWS];
    for (int table = 0; table < TABLE_COUNT; table++) {
        /* Some ids are far more common than others, and the odd ones are absent. */
        for (int row = 0; row < rows; row++)
            ids[row] = 2 * (int)(5 * pow(random_unit(random_at(table, row)), 4));
        op.tables[table] = bench_floats(bench, "table", IDS * width, 1);
        op.ids[table] = indices(bench, ids, rows);
    }
    bench->ops->embed(bench->backend, &op);

    int32_t group_ids[IDS], starts[IDS + 1] = {0}, sorted[MAX_ROWS];
    int count = 0;
    for (int id = 0, placed = 0; id < IDS; id++) {
        for (int row = 0; row < rows; row++)
            if (ids[row] == id)
                sorted[placed++] = row;
        if (placed > starts[count]) {
            group_ids[count++] = id;
            starts[count] = placed;
        }
    }
    struct grouping grouping = {.count = count};
    grouping.ids = indices(bench, group_ids, count);
    grouping.starts = indices(bench, starts, count + 1);
    grouping.rows = indices(bench, sorted, rows);
    float *table_gradient = bench_floats(bench, "table gradient", IDS * width, 1);
    const void *gradient = bench_matrix(bench, "gradient", rows * width, 1);
    bench->ops->embed_backward(bench->backend, table_gradient, gradient, &grouping, width);
}

static void play_dropout(struct bench *bench, const int *shape)
{
    struct dropout dropout = bench_dropout(bench, shape[0], 0.3);
    void *matrix = bench_matrix(bench, "matrix", shape[0] * shape[1], 1);
    bench->ops->dropout(bench->backend, matrix, &dropout, shape[0], shape[1]);
}

/* Then whether there is a residual. */
static void play_norm(struct bench *bench, const int *shape)
{
    int rows = shape[0], width = shape[1];
    struct norm_op op = {rows, width, .epsilon = 1e-2F};
    struct norm_gradients gradients = {0};
    op.input = bench_matrix(bench, "input", rows * width, 2);
    op.gain = bench_floats(bench, "gain", width, 2);
    op.bias = bench_floats(bench, "bias", width, 1);
    op.output = bench_matrix(bench, "output", rows * width, UNSET);
    op.statistics = bench_floats(bench, "statistics", 2 * rows, UNSET);
    gradients.hidden = bench_matrix(bench, "hidden gradient", rows * width, 1);
    gradients.gain = bench_floats(bench, "gain gradient", width, 1);
    gradients.bias = bench_floats(bench, "bias gradient", width, 1);
    if (shape[2]) {
        op.residual = bench_matrix(bench, "residual", rows * width, 1);
        op.input_bias = bench_floats(bench, "input bias", width, 1);
        op.dropout = bench_dropout(bench, rows, 0.2);
        gradients.input = bench_matrix(bench, "input gradient", rows * width, UNSET);
        gradients.input_bias = bench_floats(bench, "input bias gradient", width, 1);
    }
    bench->ops->norm(bench->backend, &op);
    bench->ops->norm_backward(bench->backend, &op, &gradients);
}

/* Then the function. */
static void play_activation(struct bench *bench, const int *shape)
{
    int count = shape[0] * shape[1];
    struct activation_op op = {.function = shape[2], .rows = shape[0], .width = shape[1]};
    op.input = bench_matrix(bench, "input", count, 4);
    op.bias = bench_floats(bench, "bias", op.width, 2);
    op.output = bench_matrix(bench, "output", count, UNSET);
    void *gradient = bench_matrix(bench, "gradient", count, 1);
    float *bias_gradient = bench_floats(bench, "bias gradient", op.width, 1);
    bench->ops->activation(bench->backend, &op);
    bench->ops->activation_backward(bench->backend, &op, gradient, bias_gradient);
}

/* Heads, head size, the dropout rate in per cent, and the sequences' lengths. */
static void play_attention(struct bench *bench, const int *shape)
{
    struct attention_op op = {.heads = shape[0], .head_size = shape[1]};
    int32_t offsets[SHAPE_SIZE] = {0};
    for (int i = 3; i < SHAPE_SIZE && shape[i] > 0; i++) {
        op.tokens += shape[i];
        op.longest = (int)max_u64(op.longest, shape[i]);
        offsets[++op.sequences] = op.tokens;
    }
    int count = op.tokens * op.heads * op.head_size;
    uint64_t scratch = attention_scratch_count(op.tokens, op.longest, op.heads);
    op.offsets = indices(bench, offsets, op.sequences + 1);
    op.qkv = bench_matrix(bench, "qkv", 3 * count, 2);
    op.dropout = bench_dropout(bench, op.tokens, shape[2] / 100.0);
    op.output = bench_matrix(bench, "output", count, UNSET);
    op.log_sums = bench_floats(bench, "log sums", op.tokens * op.heads, UNSET);
    op.scratch = bench_copy(bench, "scratch", BUFFER_OPAQUE, NULL, scratch * sizeof(float));
    const void *output_gradient = bench_matrix(bench, "output gradient", count, 1);
    void *qkv_gradient = bench_matrix(bench, "qkv gradient", 3 * count, UNSET);
    bench->ops->attention(bench->backend, &op);
    bench->ops->attention_backward(bench->backend, &op, output_gradient, qkv_gradient);
}

/* Then the number of classes. */
static void play_cross_entropy(struct bench *bench, const int *shape)
{
    struct cross_entropy_op op = {shape[0], shape[1], shape[2], .weight = 0.25F};
    int32_t labels[MAX_ROWS];
    for (int row = 0; row < op.rows; row++)
        labels[row] = row % 5 == 3 ? BERT_NO_LABEL : (op.classes - 1 + row * 37) % op.classes;
    op.logits = bench_matrix(bench, "logits", op.rows * op.width, 8);
    op.labels = indices(bench, labels, op.rows);
    op.loss_scale = bench_copy(bench, "loss scale", BUFFER_FLOATS, &(float){4096}, 1);
    op.score = bench_copy(bench, "score", BUFFER_DOUBLES, &(struct bert_score){1, 2, 3}, 3);
    op.scratch = bench_copy(bench, "scratch", BUFFER_OPAQUE, NULL, 2 * sizeof(float) * op.rows);
    bench->ops->cross_entropy(bench->backend, &op);
}

/* The decaying parameter's size, and the optimizer. A small one that does not decay follows. */
static void play_update(struct bench *bench, const int *shape)
{
    enum {
        SMALL = 24,
        MAX_SLICES = 512
    };
    struct slice slices[MAX_SLICES];
    int peers = (int)divide_up(shape[0], SLICE_MAX);
    for (int i = 0; i < peers; i++) {
        int count = (int)min_u64(shape[0] - i * SLICE_MAX, SLICE_MAX);
        slices[i] = (struct slice){(uint64_t)i * SLICE_MAX, count, 0, peers, true};
    }
    slices[peers] = (struct slice){shape[0], SMALL, peers, peers + 1, false};
    struct step_state step_state = {.report.optimizer.loss_scale = 4};
    struct update_op op = {{shape[1], 0.25, 0.8, 0.9, 1e-2, 0.5, 2, false},
                           .end_slice = peers + 1,
                           .first_part = true,
                           .last_part = true};
    int count = shape[0] + SMALL;
    op.planes[BERT_WEIGHTS] = bench_floats(bench, "weights", count, 1);
    op.planes[BERT_GRADIENTS] = bench_floats(bench, "gradients", count, 2);
    op.planes[BERT_FIRST_MOMENTS] = bench_floats(bench, "first moments", count, 0x1p-6F);
    op.planes[BERT_SECOND_MOMENTS] = bench_floats(bench, "second moments", count, UNSET);
    bench->ops->zero(bench->backend, op.planes[BERT_SECOND_MOMENTS], count * sizeof(float));
    op.slices = bench_copy(bench, "slices", BUFFER_OPAQUE, slices, op.end_slice * sizeof *slices);
    op.slice_sums =
        bench_copy(bench, "sums", BUFFER_OPAQUE, NULL, 2 * sizeof(float) * op.end_slice);
    op.step_state = bench_copy(bench, "step_state", BUFFER_OPAQUE, &step_state, sizeof step_state);
    void *working = bench_matrix(bench, "working weights", count, UNSET);
    bool fp32 = bench->backend->precision == BERT_PRECISION_FP32;
    op.working = fp32 ? op.planes[BERT_WEIGHTS] : working;
    for (int step = 0; step < 2; step++) {
        bench->ops->plan_update(bench->backend, &op);
        bench->ops->update(bench->backend, &op);
    }
    if (fp32)
        bench->ops->narrow(bench->backend, working, op.planes[BERT_WEIGHTS], count);
}

const struct operation operations[] = {
    {"matmul", play_matmul, {{1, 8, 8}, {37, 24, 72}, {130, 128, 8}}, {2999, 768, 1032}},
    {"fused_gelu", play_fused_gelu, {{1, 8, 8}, {37, 24, 72}, {130, 128, 8}}, {2999, 768, 3072}},
    {"narrow_and_zero", play_narrow_and_zero, {{1, 8}, {33, 136}}, {3001, 1032}},
    {"column_sums", play_column_sums, {{1, 8}, {333, 24}, {45, 776}}, {1001, 30528}},
    {"pick_rows", play_pick_rows, {{1, 8}, {19, 264}}, {2001, 1024}},
    {"embed", play_embed, {{1, 8}, {150, 264}}, {4001, 768}},
    {"dropout", play_dropout, {{1, 8}, {19, 264}, {3, 2048}}, {4001, 1024}},
    {"norm",
     play_norm,
     {{1, 8, 0}, {301, 24, 1}, {37, 776, 0}, {45, 1024, 1}, {11, 4096, 1}},
     {4001, 1024, 1}},
    {"activation",
     play_activation,
     {{1, 8, ACTIVATION_GELU},
      {77, 776, ACTIVATION_GELU},
      {21, 264, ACTIVATION_TANH},
      {21, 264, ACTIVATION_TANH_GELU}},
     {2001, 4096, ACTIVATION_GELU}},
    {"attention",
     play_attention,
     {{2, 64, 20, 1, 17, 64, 65, 2},
      {1, 64, 10, 33, 161, 128},
      {1, 64, 0, 100},
      {3, 8, 20, 1, 35, 16},
      {1, 120, 20, 70, 3}},
     {12, 64, 10, 512, 511, 193, 129, 320, 449, 256}},
    {"cross_entropy",
     play_cross_entropy,
     {{1, 8, 2}, {300, 8, 2}, {9, 128, 75}, {5, 9024, 9001}},
     {601, 30528, 30522}},
    {"update",
     play_update,
     {{8, BERT_ADAMW}, {40008, BERT_ADAMW}, {8, BERT_LAMB}, {40008, BERT_LAMB}},
     {5000008, BERT_LAMB}},
};

const int operation_count = COUNT_OF(operations);
