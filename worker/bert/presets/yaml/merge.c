#include "worker/bert/presets/yaml/merge.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"

#define MERGE_KEY "<<"

static bool is_merge(const struct entry *entry)
{
    return strcmp(entry->key->text, MERGE_KEY) == 0;
}

static enum status inherit(const struct tree *tree, struct node *mapping, const struct node *parent,
                           int line, struct error *error)
{
    if (parent->kind != NODE_MAPPING)
        return TREE_FAIL(tree, line, error,
                         MERGE_KEY " takes a mapping, as in '" MERGE_KEY
                                   ": *name', or a list of mappings");
    for (size_t i = 0; i < parent->count; i++)
        TRY(node_append(mapping, parent->entries[i], error));
    return STATUS_OK;
}

/* Lays the entries out so that the last of a name wins: the mapping's own over merged ones, a later
 * merge key over an earlier one, and the first of a list of mappings over the rest. */
static enum status lay_out(const struct tree *tree, struct node *mapping,
                           const struct entry *written, size_t count, struct error *error)
{
    for (const struct entry *entry = written; entry < written + count; entry++) {
        const struct node *value = entry->value;
        if (!is_merge(entry))
            continue;
        if (value->kind != NODE_LIST)
            TRY(inherit(tree, mapping, value, entry->key->line, error));
        for (size_t i = value->count; value->kind == NODE_LIST && i-- > 0;)
            TRY(inherit(tree, mapping, value->entries[i].value, entry->key->line, error));
    }
    for (const struct entry *entry = written; entry < written + count; entry++)
        if (!is_merge(entry))
            TRY(node_append(mapping, *entry, error));
    return STATUS_OK;
}

/* Keeps the last entry of each name. The first `inherited` entries are meant to be overridden. */
static enum status drop_overridden(const struct tree *tree, struct node *mapping, size_t inherited,
                                   struct error *error)
{
    json_t *last = json_object();
    int failed = 0;
    for (size_t i = 0; i < mapping->count; i++)
        failed |=
            json_object_set_new(last, mapping->entries[i].key->text, json_integer((json_int_t)i));
    size_t kept = 0;
    for (size_t i = 0; !failed && i < mapping->count; i++) {
        const struct node *key = mapping->entries[i].key;
        size_t winner = (size_t)json_integer_value(json_object_get(last, key->text));
        if (winner == i)
            mapping->entries[kept++] = mapping->entries[i];
        else if (i >= inherited)
            log_warning("warning: %s, line %d: '%.80s' is ignored, since line %d gives it again",
                        tree->name, key->line, key->text, mapping->entries[winner].key->line);
    }
    mapping->count = kept;
    json_decref(last);
    return failed ? FAIL_MEMORY(error, tree->name) : STATUS_OK;
}

enum status merge_resolve(const struct tree *tree, struct node *mapping, struct error *error)
{
    struct entry *written = mapping->entries;
    size_t count = mapping->count, own = 0;
    if (count == 0)
        return STATUS_OK;
    for (size_t i = 0; i < count; i++)
        own += !is_merge(&written[i]);
    mapping->entries = NULL;
    mapping->count = mapping->capacity = 0;
    enum status status = lay_out(tree, mapping, written, count, error);
    free(written);
    return status ? status : drop_overridden(tree, mapping, mapping->count - own, error);
}
