/* A YAML document with its aliases and merge keys resolved as PyYAML resolves them, in which every
 * value knows its line. */
#pragma once

#include <jansson.h>
#include <yaml.h>

#include "common/base/status.h"

/* The values and the bytes count every alias as a copy of what it names. */
enum {
    TREE_MAX_DEPTH = 32,
    TREE_MAX_VALUES = 100000,
    TREE_MAX_BYTES = 4 * MIB,
};

struct node {
    int line;
    bool has_anchor, has_tag;
    const char *text; /* of a scalar, as written; else NULL */
    json_t *meaning;  /* the whole value, with its types and without lines */
    json_t *members;  /* of a mapping, by name, each for tree_entry(); the merged ones first */
    size_t values, bytes;
};

struct entry {
    const struct node *key, *value;
};

struct tree {
    const char *name; /* the caller's, for messages */
    yaml_document_t document;
    struct node *nodes; /* one for each of the document's, of which the first is the root */
    size_t count, capacity;
};

/* `text` is UTF-8. Whatever the result, the tree must be freed. */
enum status tree_parse(struct tree *tree, const char *name, const char *text, size_t length,
                       struct error *error);
void tree_free(struct tree *tree);

struct entry tree_entry(const struct tree *tree, const json_t *member);

/* The value of a key in a mapping, or NULL. */
const struct node *tree_get(const struct tree *tree, const struct node *mapping, const char *key);

/* For `return TREE_FAIL(...)`: the message starts with the file and the line. */
#define TREE_FAIL(tree, line, error, ...)              \
    (error_set((error), STATUS_ARGUMENT, __VA_ARGS__), \
     error_prefix((error), "%s, line %d: ", (tree)->name, (line)), STATUS_ARGUMENT)
