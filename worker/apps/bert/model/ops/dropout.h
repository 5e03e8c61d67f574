/* Dropout masks, for C and CUDA alike. None is stored: both passes of every back end compute the
 * same one from a token's key, the place in the model and the column. */
#pragma once

#include <stdbool.h>

#include "worker/apps/bert/model/random.h"

#define DROPOUT_RESOLUTION 65536U

struct dropout {
    const uint32_t *token_keys; /* from seed, step, sample and position */
    uint32_t site;              /* the place in the model; attention adds the head's number */
    uint32_t threshold;         /* the rate, out of DROPOUT_RESOLUTION; 0 turns dropout off */
    float scale;                /* of the values kept */
};

PORTABLE uint32_t dropout_row_key(const struct dropout *dropout, int token, int head)
{
    return random_at32(dropout->token_keys[token], dropout->site + head);
}

/* One draw decides two columns, 8 apart, because a tensor-core thread holds such a pair whether
 * the matrix is transposed or not. `column` is the first: its bit of value 8 is clear. */
PORTABLE uint32_t dropout_draw(uint32_t row_key, int column)
{
    return random_at32(row_key, column);
}

PORTABLE bool dropout_draw_keeps(const struct dropout *dropout, uint32_t draw, bool second)
{
    return (second ? draw : draw << 16) >= dropout->threshold << 16;
}

/* What a value is multiplied by. */
PORTABLE float dropout_factor(const struct dropout *dropout, uint32_t row_key, int column)
{
    uint32_t draw = dropout_draw(row_key, column & ~8);
    return dropout_draw_keeps(dropout, draw, (column & 8) != 0) ? dropout->scale : 0.0F;
}
