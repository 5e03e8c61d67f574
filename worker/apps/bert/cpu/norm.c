/* Layer norm, with the bias, dropout and residual before it. */
#include "worker/apps/bert/cpu/operations.h"

VECTORISED static void normalise(const struct norm_op *op, int row)
{
    int width = op->width;
    const float *input = row_of(op->input, row, width);
    float *output = row_of(op->output, row, width);
    float mean = row_sum(input, width) / (float)width;
    for (int i = 0; i < width; i++)
        output[i] = input[i] - mean;
    float scale = 1 / sqrtf(row_dot(output, output, width) / (float)width + op->epsilon);
    for (int i = 0; i < width; i++)
        output[i] = output[i] * scale * op->gain[i] + op->bias[i];
    op->statistics[2 * row] = mean;
    op->statistics[2 * row + 1] = scale;
}

void cpu_norm(struct bert_backend *backend, const struct norm_op *op)
{
    (void)backend;
    for (int row = 0; row < op->rows; row++) {
        if (op->residual) {
            float *input = row_of(op->input, row, op->width);
            row_add(input, op->input_bias, op->width);
            row_dropout(input, input, &op->dropout, row, 0, op->width);
            row_add(input, const_row(op->residual, row, op->width), op->width);
        }
        normalise(op, row);
    }
}

VECTORISED static void normalise_backward(const struct norm_op *op,
                                          const struct norm_gradients *gradients, int row)
{
    int width = op->width;
    const float *input = row_of(op->input, row, width);
    float *gradient = row_of(gradients->hidden, row, width);
    float mean = op->statistics[2 * row];
    float scale = op->statistics[2 * row + 1];
    float normal[BERT_MAX_HIDDEN_SIZE];

    row_add(gradients->bias, gradient, width);
    for (int i = 0; i < width; i++) {
        normal[i] = (input[i] - mean) * scale;
        gradients->gain[i] += gradient[i] * normal[i];
        gradient[i] *= op->gain[i];
    }
    float shift = row_sum(gradient, width) / (float)width;
    float slope = row_dot(gradient, normal, width) / (float)width;
    for (int i = 0; i < width; i++)
        gradient[i] = (gradient[i] - shift - normal[i] * slope) * scale;
}

void cpu_norm_backward(struct bert_backend *backend, const struct norm_op *op,
                       const struct norm_gradients *gradients)
{
    (void)backend;
    for (int row = 0; row < op->rows; row++) {
        normalise_backward(op, gradients, row);
        if (op->residual) {
            float *input = row_of(gradients->input, row, op->width);
            row_dropout(input, row_of(gradients->hidden, row, op->width), &op->dropout, row, 0,
                        op->width);
            row_add(gradients->input_bias, input, op->width);
        }
    }
}
