/* Softmax, cross-entropy and its gradient, in place. */
#include <string.h>

#include "worker/apps/bert/cpu/operations.h"

static void score_row(const struct cross_entropy_op *op, float *logits, int label)
{
    float largest = row_max(logits, op->classes);
    float margin = largest - logits[label];
    row_exp(logits, largest, op->classes);
    float sum = row_sum(logits, op->classes);
    op->score->loss += margin + logf(sum);
    op->score->correct += margin == 0;
    op->score->count++;
    if (op->weight != 0) {
        float factor = op->weight * *op->loss_scale;
        row_scale(logits, factor / sum, op->classes);
        logits[label] -= factor;
    }
}

void cpu_cross_entropy(struct bert_backend *backend, const struct cross_entropy_op *op)
{
    (void)backend;
    for (int row = 0; row < op->rows; row++) {
        float *logits = row_of(op->logits, row, op->width);
        int used = op->labels[row] == BERT_NO_LABEL ? 0 : op->classes;
        if (used > 0)
            score_row(op, logits, op->labels[row]);
        memset(logits + used, 0, (op->width - used) * sizeof *logits);
    }
}
