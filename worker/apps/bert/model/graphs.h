/* Graphs of the parts of a pass, kept for the latest shapes of batch. A graph repeats its
 * arguments, so a part may depend on the batch only through `struct graph_key` and the back end's
 * memory. */
#pragma once

#include "worker/apps/bert/model/layers/inputs.h"

#define GRAPH_SHAPES 16

/* All that the encoder's layers take from the inputs. */
struct graph_key {
    int tokens, segments, longest;
    const int32_t *offsets;
    const uint32_t *token_keys;
};

struct graph_set {
    struct graph_key key;
    uint64_t last_pass;
    void **parts; /* NULL where none has been made */
};

struct graphs {
    struct bert_backend *backend;
    int part_count; /* 0 unless the back end uses graphs */
    uint64_t passes;
    struct graph_set sets[GRAPH_SHAPES];
    struct graph_set *current; /* NULL if this pass runs without graphs */
};

/* Whatever the result, they must be freed. Zeroed ones may be. */
enum status graphs_init(struct graphs *graphs, struct bert_backend *backend, int part_count,
                        struct error *error);
void graphs_free(struct graphs *graphs);

/* Begins a pass, which runs without graphs if `inputs` is NULL. So does a shape's first pass, which
 * loads its kernels and may be its only one. */
void graphs_select(struct graphs *graphs, const struct inputs *inputs);

/* These surround a part. The first says whether its operations must be called. */
bool graphs_enter(struct graphs *graphs, int part);
void graphs_leave(struct graphs *graphs, int part);
