/* A YAML document with its aliases and merge keys resolved as PyYAML resolves them, in which every
 * value knows its line. */
#pragma once

#include <jansson.h>

#include "common/base/status.h"

/* The values and the bytes count every alias as a copy of what it names. */
enum {
    TREE_MAX_DEPTH = 32,
    TREE_MAX_VALUES = 100000,
    TREE_MAX_BYTES = 4 * MIB,
};

enum node_kind {
    NODE_SCALAR,
    NODE_LIST,
    NODE_MAPPING,
};

struct entry {
    const struct node *key; /* a scalar; NULL in a list */
    const struct node *value;
};

struct node {
    enum node_kind kind;
    int line;

    char *text; /* of a scalar, as written; else NULL */

    /* A mapping has each key once, the merged ones first. */
    struct entry *entries;
    size_t count, capacity;

    json_t *meaning; /* the whole value, with its types and without lines */
    struct node *older;
};

struct tree {
    const char *name;        /* the caller's, for messages */
    const struct node *root; /* NULL if the text holds only comments */
    struct node *newest;
};

/* `text` is UTF-8. Whatever the result, the tree must be freed. */
enum status tree_parse(struct tree *tree, const char *name, const char *text, size_t length,
                       struct error *error);
void tree_free(struct tree *tree);

/* The value of a key in a mapping, or NULL. */
const struct node *node_get(const struct node *mapping, const char *key);

enum status node_append(struct node *node, struct entry entry, struct error *error);

/* For `return TREE_FAIL(...)`: the message starts with the file and the line. */
#define TREE_FAIL(tree, line, error, ...)              \
    (error_set((error), STATUS_ARGUMENT, __VA_ARGS__), \
     error_prefix((error), "%s, line %d: ", (tree)->name, (line)), STATUS_ARGUMENT)
