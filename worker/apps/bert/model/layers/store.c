#include "worker/apps/bert/model/layers/store.h"

#include <stdio.h>

void *store_take(struct store *store, uint64_t bytes)
{
    void *taken = store->memory ? store->memory + store->bytes : NULL;
    store->bytes += round_up(bytes, 256);
    return taken;
}

float *store_take_floats(struct store *store, uint64_t count)
{
    return store_take(store, count * sizeof(float));
}

void *store_take_matrix(struct store *store, uint64_t rows, uint64_t width)
{
    return store_take(store, rows * width * store->element_size);
}

uint64_t store_declare(struct store *store, const char *prefix, const char *suffix,
                       enum parameter_role role, int rows, int columns)
{
    struct parameter *parameter = &store->parameters[store->parameter_count++];
    *parameter = (struct parameter){
        .public.dimensions = columns ? 2 : 1,
        .public.shape = {rows, columns},
        .public.count = (uint64_t)rows * (columns ? columns : 1),
        .role = role,
        .offset = store->value_count,
    };
    snprintf(parameter->public.name, sizeof parameter->public.name, "%s.%s", prefix, suffix);
    store->value_count += parameter->public.count;
    return parameter->offset;
}

void store_pad(struct store *store, uint64_t count)
{
    store->value_count += count;
}

void store_take_planes(struct store *store)
{
    for (int plane = 0; plane < BERT_PLANE_COUNT; plane++) {
        if (plane != BERT_GRADIENTS || !store->gradients_apart)
            store->planes[plane] = store_take_floats(store, store->value_count);
    }
    store->working = store->element_size == sizeof(float)
                         ? store->planes[BERT_WEIGHTS]
                         : store_take_matrix(store, 1, store->value_count);
}
