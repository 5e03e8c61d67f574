/* Operations that move, add or mask whole rows. */
#include <string.h>

#include "worker/apps/bert/cpu/operations.h"

void cpu_add_column_sums(struct bert_backend *backend, float *sums, const void *matrix, int rows,
                         int width)
{
    (void)backend;
    for (int row = 0; row < rows; row++)
        row_add(sums, const_row(matrix, row, width), width);
}

void cpu_pick_rows(struct bert_backend *backend, void *picked, const void *all,
                   const int32_t *indices, int rows, int width)
{
    (void)backend;
    for (int row = 0; row < rows; row++)
        memcpy(row_of(picked, row, width), const_row(all, indices[row], width),
               width * sizeof(float));
}

void cpu_pick_rows_backward(struct bert_backend *backend, const void *picked, void *all,
                            const int32_t *indices, int rows, int width)
{
    (void)backend;
    for (int row = 0; row < rows; row++)
        row_add(row_of(all, indices[row], width), const_row(picked, row, width), width);
}

void cpu_embed(struct bert_backend *backend, const struct embed_op *op)
{
    (void)backend;
    for (int row = 0; row < op->rows; row++) {
        float *sum = memset(row_of(op->output, row, op->width), 0, op->width * sizeof(float));
        for (int table = 0; table < TABLE_COUNT; table++)
            row_add(sum, const_row(op->tables[table], op->ids[table][row], op->width), op->width);
    }
}

void cpu_embed_backward(struct bert_backend *backend, float *table_gradient, const void *gradient,
                        const struct grouping *grouping, int width)
{
    (void)backend;
    for (int group = 0; group < grouping->count; group++) {
        float *sum = row_of(table_gradient, grouping->ids[group], width);
        for (int i = grouping->starts[group]; i < grouping->starts[group + 1]; i++)
            row_add(sum, const_row(gradient, grouping->rows[i], width), width);
    }
}

void cpu_dropout(struct bert_backend *backend, void *matrix, const struct dropout *dropout,
                 int rows, int width)
{
    (void)backend;
    for (int row = 0; row < rows; row++) {
        float *values = row_of(matrix, row, width);
        row_dropout(values, values, dropout, row, 0, width);
    }
}
