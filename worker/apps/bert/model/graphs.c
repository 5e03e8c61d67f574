#include "worker/apps/bert/model/graphs.h"

#include <stdlib.h>

enum status graphs_init(struct graphs *graphs, struct bert_backend *backend, int part_count,
                        struct error *error)
{
    *graphs = (struct graphs){.backend = backend};
    if (!backend->uses_graphs)
        return STATUS_OK;
    void **parts = calloc((size_t)GRAPH_SHAPES * part_count, sizeof *parts);
    if (!parts)
        return FAIL_MEMORY(error, "the model's graphs");
    graphs->part_count = part_count;
    for (int i = 0; i < GRAPH_SHAPES; i++)
        graphs->sets[i].parts = parts + (size_t)i * part_count;
    return STATUS_OK;
}

static void empty(const struct graphs *graphs, struct graph_set *set)
{
    for (int i = 0; i < graphs->part_count; i++) {
        if (set->parts[i])
            graphs->backend->ops->release_graph(graphs->backend, set->parts[i]);
        set->parts[i] = NULL;
    }
}

void graphs_free(struct graphs *graphs)
{
    for (int i = 0; i < GRAPH_SHAPES; i++)
        empty(graphs, &graphs->sets[i]);
    free(graphs->sets[0].parts);
}

static bool same_key(const struct graph_key *a, const struct graph_key *b)
{
    return a->tokens == b->tokens && a->segments == b->segments && a->longest == b->longest &&
           a->offsets == b->offsets && a->token_keys == b->token_keys;
}

void graphs_select(struct graphs *graphs, const struct inputs *inputs)
{
    graphs->current = NULL;
    if (!inputs || graphs->part_count == 0)
        return;
    const struct graph_key key = {inputs->tokens, inputs->segments, inputs->longest,
                                  inputs->offsets, inputs->token_keys};
    struct graph_set *oldest = graphs->sets;
    for (struct graph_set *set = graphs->sets; set < graphs->sets + GRAPH_SHAPES; set++) {
        if (same_key(&set->key, &key)) {
            set->last_pass = ++graphs->passes;
            graphs->current = set;
            return;
        }
        if (set->last_pass < oldest->last_pass)
            oldest = set;
    }
    empty(graphs, oldest);
    oldest->key = key;
    oldest->last_pass = ++graphs->passes;
}

bool graphs_enter(struct graphs *graphs, int part)
{
    if (!graphs->current)
        return true;
    if (graphs->current->parts[part])
        return false;
    graphs->backend->ops->start_graph(graphs->backend);
    return true;
}

void graphs_leave(struct graphs *graphs, int part)
{
    struct bert_backend *backend = graphs->backend;
    if (!graphs->current)
        return;
    void **graph = &graphs->current->parts[part];
    if (!*graph)
        *graph = backend->ops->finish_graph(backend);
    if (*graph)
        backend->ops->replay_graph(backend, *graph);
}
