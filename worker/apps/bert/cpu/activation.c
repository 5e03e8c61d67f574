/* Bias and activation function. */
#include "worker/apps/bert/cpu/operations.h"
#include "worker/apps/bert/model/ops/scalar.h"

VECTORISED static void activate(const struct activation_op *op, const float *input, float *output)
{
    if (op->function == ACTIVATION_GELU)
        for (int i = 0; i < op->width; i++)
            output[i] = gelu(input[i] + op->bias[i]);
    else if (op->function == ACTIVATION_TANH_GELU)
        for (int i = 0; i < op->width; i++)
            output[i] = tanh_gelu(input[i] + op->bias[i]);
    else
        for (int i = 0; i < op->width; i++)
            output[i] = tanhf(input[i] + op->bias[i]);
}

void cpu_activation(struct bert_backend *backend, const struct activation_op *op)
{
    (void)backend;
    for (int row = 0; row < op->rows; row++)
        activate(op, const_row(op->input, row, op->width), row_of(op->output, row, op->width));
}

VECTORISED static void activate_backward(const struct activation_op *op, const float *input,
                                         float *gradient)
{
    if (op->function == ACTIVATION_GELU)
        for (int i = 0; i < op->width; i++)
            gradient[i] *= gelu_slope(input[i] + op->bias[i]);
    else if (op->function == ACTIVATION_TANH_GELU)
        for (int i = 0; i < op->width; i++)
            gradient[i] *= tanh_gelu_slope(input[i] + op->bias[i]);
    else
        for (int i = 0; i < op->width; i++)
            gradient[i] *= tanh_slope(input[i] + op->bias[i]);
}

void cpu_activation_backward(struct bert_backend *backend, const struct activation_op *op,
                             void *gradient, float *bias_gradient)
{
    (void)backend;
    for (int row = 0; row < op->rows; row++) {
        float *values = row_of(gradient, row, op->width);
        activate_backward(op, const_row(op->input, row, op->width), values);
        row_add(bias_gradient, values, op->width);
    }
}
