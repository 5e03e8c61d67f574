/* Where a model's memory goes. Layers declare their parameters and buffers here twice: with no
 * memory, to learn the size, and again once it has been allocated. */
#pragma once

#include "worker/apps/bert/model/ops/ops.h"

enum parameter_role {
    ROLE_MATRIX, /* starts random, and decays */
    ROLE_BIAS,   /* starts at 0 */
    ROLE_GAIN,   /* starts at 1 */
};

struct parameter {
    struct bert_parameter public;
    enum parameter_role role;
    uint64_t offset; /* in every plane */
};

struct store {
    char *memory; /* NULL while measuring */
    uint64_t bytes;
    size_t element_size;
    bool gradients_apart; /* their plane is not taken from here */

    struct parameter *parameters;
    int parameter_count;
    uint64_t value_count; /* of a plane, with the zeros that align parameters */

    float *planes[BERT_PLANE_COUNT];
    void *working; /* the weights in the back end's precision */
};

void *store_take(struct store *store, uint64_t bytes);
float *store_take_floats(struct store *store, uint64_t count);
void *store_take_matrix(struct store *store, uint64_t rows, uint64_t width);

/* Appends the parameter "prefix.suffix", and returns its offset. A vector has 0 columns. Those
 * declared in a row are contiguous, so that several can serve as one matrix. */
uint64_t store_declare(struct store *store, const char *prefix, const char *suffix,
                       enum parameter_role role, int rows, int columns);

/* Appends zeros, which the optimizer leaves as they are. */
void store_pad(struct store *store, uint64_t count);

/* Takes the planes, after the last parameter. */
void store_take_planes(struct store *store);

static inline const float *store_weights(const struct store *store, uint64_t offset)
{
    return store->planes[BERT_WEIGHTS] + offset;
}

static inline float *store_gradients(const struct store *store, uint64_t offset)
{
    return store->planes[BERT_GRADIENTS] + offset;
}

static inline void *store_working(const struct store *store, uint64_t offset)
{
    return (char *)store->working + offset * store->element_size;
}
