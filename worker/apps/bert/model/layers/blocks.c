#include <stdio.h>

#include "worker/apps/bert/model/layers/layers.h"

struct dropout network_dropout(const struct network *net, uint32_t site, double rate)
{
    uint32_t threshold = net->training ? (uint32_t)lround(rate * DROPOUT_RESOLUTION) : 0;
    return (struct dropout){
        .token_keys = net->inputs.token_keys,
        .site = site,
        .threshold = threshold,
        .scale = (float)DROPOUT_RESOLUTION / (float)(DROPOUT_RESOLUTION - threshold),
    };
}

void network_score(const struct network *net, struct cross_entropy_op op, uint64_t total)
{
    op.weight = total ? (float)(1.0 / (double)total) : 0;
    op.loss_scale = &net->step_state->report.optimizer.loss_scale;
    op.scratch = net->scratch;
    net->ops->cross_entropy(net->backend, &op);
}

/* ---- Linear ---- */

struct linear linear_declare(struct network *net, const char *prefix, const char *name, int inputs,
                             int outputs)
{
    char path[64];
    snprintf(path, sizeof path, "%s.%s", prefix, name);
    struct linear linear = {.inputs = inputs, .outputs = (int)round_up(outputs, 8)};
    linear.weight = store_declare(&net->store, path, "weight", ROLE_MATRIX, outputs, inputs);
    store_pad(&net->store, (uint64_t)(linear.outputs - outputs) * inputs);
    linear.bias = store_declare(&net->store, path, "bias", ROLE_BIAS, outputs, 0);
    store_pad(&net->store, linear.outputs - outputs);
    return linear;
}

static struct matmul_op to_output(const struct network *net, const struct linear *linear,
                                  const void *input, void *output, int rows)
{
    return (struct matmul_op){
        .m = rows,
        .n = linear->outputs,
        .k = linear->inputs,
        .a = input,
        .b = store_working(&net->store, linear->weight),
        .transpose_b = true,
        .c = output,
    };
}

static void add_weight_gradient(const struct network *net, const struct linear *linear,
                                const void *input, const void *output_gradient, int rows)
{
    struct matmul_op op = {
        .m = linear->outputs,
        .n = linear->inputs,
        .k = rows,
        .a = output_gradient,
        .transpose_a = true,
        .b = input,
        .c = store_gradients(&net->store, linear->weight),
        .c_is_fp32 = true,
        .accumulate = true,
    };
    net->ops->matmul(net->backend, &op);
}

static struct matmul_op to_input_gradient(const struct network *net, const struct linear *linear,
                                          const void *output_gradient, void *input_gradient,
                                          int rows)
{
    return (struct matmul_op){
        .m = rows,
        .n = linear->inputs,
        .k = linear->outputs,
        .a = output_gradient,
        .b = store_working(&net->store, linear->weight),
        .c = input_gradient,
    };
}

/* These two leave the bias to the operation that follows, which adds it at no cost. */
static void linear_forward(const struct network *net, const struct linear *linear,
                           const void *input, void *output, int rows)
{
    struct matmul_op op = to_output(net, linear, input, output, rows);
    net->ops->matmul(net->backend, &op);
}

static void linear_backward(const struct network *net, const struct linear *linear,
                            const void *input, const void *output_gradient, void *input_gradient,
                            bool accumulate, int rows)
{
    struct matmul_op op = to_input_gradient(net, linear, output_gradient, input_gradient, rows);
    op.accumulate = accumulate;
    add_weight_gradient(net, linear, input, output_gradient, rows);
    net->ops->matmul(net->backend, &op);
}

void affine_forward(const struct network *net, const struct linear *linear, const void *input,
                    void *output, int rows)
{
    struct matmul_op op = to_output(net, linear, input, output, rows);
    op.bias = store_working(&net->store, linear->bias);
    net->ops->matmul(net->backend, &op);
}

void affine_backward(const struct network *net, const struct linear *linear, const void *input,
                     const void *output_gradient, void *input_gradient, bool accumulate, int rows)
{
    net->ops->add_column_sums(net->backend, store_gradients(&net->store, linear->bias),
                              output_gradient, rows, linear->outputs);
    linear_backward(net, linear, input, output_gradient, input_gradient, accumulate, rows);
}

/* ---- Dense ---- */

struct dense dense_declare(struct network *net, const char *prefix, const char *name,
                           enum activation function, int outputs, uint64_t max_rows)
{
    struct dense dense = {.function = function};
    dense.linear = linear_declare(net, prefix, name, net->config.hidden_size, outputs);
    dense.product = store_take_matrix(&net->store, max_rows, outputs);
    dense.output = store_take_matrix(&net->store, max_rows, outputs);
    return dense;
}

static struct activation_op dense_op(const struct network *net, const struct dense *dense, int rows)
{
    return (struct activation_op){
        .function = dense->function,
        .rows = rows,
        .width = dense->linear.outputs,
        .input = dense->product,
        .bias = store_weights(&net->store, dense->linear.bias),
        .output = dense->output,
    };
}

void dense_forward(const struct network *net, const struct dense *dense, const void *input,
                   int rows)
{
    struct activation_op op = dense_op(net, dense, rows);
    linear_forward(net, &dense->linear, input, dense->product, rows);
    net->ops->activation(net->backend, &op);
}

void dense_backward(const struct network *net, const struct dense *dense, const void *input,
                    void *output_gradient, void *input_gradient, bool accumulate, int rows)
{
    struct activation_op op = dense_op(net, dense, rows);
    net->ops->activation_backward(net->backend, &op, output_gradient,
                                  store_gradients(&net->store, dense->linear.bias));
    linear_backward(net, &dense->linear, input, output_gradient, input_gradient, accumulate, rows);
}

/* ---- Norm ---- */

struct norm norm_declare(struct network *net, const char *prefix, uint64_t max_rows)
{
    int width = net->config.hidden_size;
    struct norm norm;
    norm.gain = store_declare(&net->store, prefix, "LayerNorm.weight", ROLE_GAIN, width, 0);
    norm.bias = store_declare(&net->store, prefix, "LayerNorm.bias", ROLE_BIAS, width, 0);
    norm.output = store_take_matrix(&net->store, max_rows, width);
    norm.statistics = store_take_floats(&net->store, 2 * max_rows);
    return norm;
}

static struct norm_op norm_op(const struct network *net, const struct norm *norm, void *input,
                              int rows)
{
    return (struct norm_op){
        .rows = rows,
        .width = net->config.hidden_size,
        .input = input,
        .gain = store_weights(&net->store, norm->gain),
        .bias = store_weights(&net->store, norm->bias),
        .epsilon = (float)net->config.layer_norm_eps,
        .output = norm->output,
        .statistics = norm->statistics,
    };
}

static struct norm_gradients norm_gradients(const struct network *net, const struct norm *norm,
                                            void *hidden)
{
    return (struct norm_gradients){
        .hidden = hidden,
        .gain = store_gradients(&net->store, norm->gain),
        .bias = store_gradients(&net->store, norm->bias),
    };
}

void norm_forward(const struct network *net, const struct norm *norm, void *input, int rows)
{
    struct norm_op op = norm_op(net, norm, input, rows);
    net->ops->norm(net->backend, &op);
}

void norm_backward(const struct network *net, const struct norm *norm, void *input, void *gradient,
                   int rows)
{
    struct norm_op op = norm_op(net, norm, input, rows);
    struct norm_gradients gradients = norm_gradients(net, norm, gradient);
    net->ops->norm_backward(net->backend, &op, &gradients);
}

/* ---- Merge ---- */

struct merge merge_declare(struct network *net, const char *prefix, int inputs)
{
    struct merge merge = {.site = net->dropout_sites++};
    merge.linear = linear_declare(net, prefix, "dense", inputs, net->config.hidden_size);
    merge.norm = norm_declare(net, prefix, net->max_tokens);
    merge.sum = store_take_matrix(&net->store, net->max_tokens, net->config.hidden_size);
    return merge;
}

static struct norm_op merge_op(const struct network *net, const struct merge *merge,
                               const void *residual)
{
    struct norm_op op = norm_op(net, &merge->norm, merge->sum, net->inputs.tokens);
    op.residual = residual;
    op.input_bias = store_weights(&net->store, merge->linear.bias);
    op.dropout = network_dropout(net, merge->site, net->config.hidden_dropout_prob);
    return op;
}

void merge_forward(const struct network *net, const struct merge *merge, const void *inner,
                   const void *residual)
{
    struct norm_op op = merge_op(net, merge, residual);
    linear_forward(net, &merge->linear, inner, merge->sum, op.rows);
    net->ops->norm(net->backend, &op);
}

/* Leaves the gradient of the linear layer's output in the network's branch gradient. */
static void merge_norm_backward(const struct network *net, const struct merge *merge,
                                const void *residual)
{
    struct norm_op op = merge_op(net, merge, residual);
    struct norm_gradients gradients = norm_gradients(net, &merge->norm, net->hidden_gradient);
    gradients.input = net->branch_gradient;
    gradients.input_bias = store_gradients(&net->store, merge->linear.bias);
    net->ops->norm_backward(net->backend, &op, &gradients);
}

void merge_backward(const struct network *net, const struct merge *merge, const void *inner,
                    const void *residual, void *inner_gradient)
{
    merge_norm_backward(net, merge, residual);
    linear_backward(net, &merge->linear, inner, net->branch_gradient, inner_gradient, false,
                    net->inputs.tokens);
}

/* ---- Dense and merge, with GELU inside their products ---- */

void fused_forward(const struct network *net, const struct dense *dense, const void *input,
                   int rows)
{
    struct matmul_op op = to_output(net, &dense->linear, input, dense->output, rows);
    op.bias = store_working(&net->store, dense->linear.bias);
    op.epilogue = EPILOGUE_GELU;
    op.gelu_input = dense->product;
    net->ops->matmul(net->backend, &op);
}

void fused_backward(const struct network *net, const struct dense *dense, const struct merge *merge,
                    const void *input)
{
    int rows = net->inputs.tokens;
    struct matmul_op op =
        to_input_gradient(net, &merge->linear, net->branch_gradient, net->wide_gradient, rows);
    op.epilogue = EPILOGUE_GELU_SLOPE;
    op.gelu_input = dense->product;
    op.column_sums = net->column_sums;
    merge_norm_backward(net, merge, input);
    add_weight_gradient(net, &merge->linear, dense->output, net->branch_gradient, rows);
    net->ops->matmul(net->backend, &op);
    net->ops->add_column_sums(net->backend, store_gradients(&net->store, dense->linear.bias),
                              net->column_sums, 1, dense->linear.outputs);
    linear_backward(net, &dense->linear, input, net->wide_gradient, net->hidden_gradient, true,
                    rows);
}
