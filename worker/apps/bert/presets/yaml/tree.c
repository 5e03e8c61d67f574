#include "worker/apps/bert/presets/yaml/tree.h"

#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/parse.h"
#include "worker/apps/bert/presets/yaml/load.h"
#include "worker/apps/bert/presets/yaml/scalar.h"

#define MERGE_KEY "<<"

/* libyaml numbers the nodes from 1. */
static struct node *node_at(const struct tree *tree, json_int_t id)
{
    return &tree->nodes[id - 1];
}

static const yaml_node_t *source_of(const struct tree *tree, const struct node *node)
{
    return &tree->document.nodes.start[node - tree->nodes];
}

struct entry tree_entry(const struct tree *tree, const json_t *member)
{
    return (struct entry){node_at(tree, json_integer_value(json_array_get(member, 0))),
                          node_at(tree, json_integer_value(json_array_get(member, 1)))};
}

const struct node *tree_get(const struct tree *tree, const struct node *mapping, const char *key)
{
    const json_t *member = json_object_get(mapping->members, key);
    return member ? tree_entry(tree, member).value : NULL;
}

static enum status resolve(const struct tree *tree, struct node *node, struct error *error);

/* An alias names a node that has begun, and so is either resolved or around it. */
static enum status resolve_part(const struct tree *tree, struct node *whole, int id, int line,
                                struct error *error)
{
    struct node *part = node_at(tree, id);
    if (part->values == 0)
        TRY(resolve(tree, part, error));
    if (!part->meaning)
        return TREE_FAIL(tree, line, error, "an alias stands within the value that it names");
    whole->values += part->values;
    whole->bytes += part->bytes;
    return tree_check_size(tree, whole->values, whole->bytes, line, error);
}

static enum status resolve_list(const struct tree *tree, struct node *list, struct error *error)
{
    const yaml_node_item_t *start = source_of(tree, list)->data.sequence.items.start;
    const yaml_node_item_t *end = source_of(tree, list)->data.sequence.items.top;
    for (const yaml_node_item_t *item = start; item < end; item++)
        TRY(resolve_part(tree, list, *item, list->line, error));
    list->meaning = json_array();
    for (const yaml_node_item_t *item = start; item < end; item++)
        if (json_array_append(list->meaning, node_at(tree, *item)->meaning) != 0)
            return FAIL_MEMORY(error, tree->name);
    return STATUS_OK;
}

/* Each overrides a member of its name, and goes last. */
static enum status take_members(struct node *mapping, json_t *members, struct error *error)
{
    const char *name;
    json_t *member;
    json_object_foreach (members, name, member) {
        json_object_del(mapping->members, name);
        if (json_object_set(mapping->members, name, member) != 0)
            return FAIL_MEMORY(error, "the presets");
    }
    return STATUS_OK;
}

/* Of a list of mappings, the first wins. */
static enum status merge(const struct tree *tree, struct node *mapping, yaml_node_pair_t pair,
                         struct error *error)
{
    const yaml_node_t *value = source_of(tree, node_at(tree, pair.value));
    bool is_list = value->type == YAML_SEQUENCE_NODE;
    const int *first = is_list ? value->data.sequence.items.start : &pair.value;
    for (const int *id = is_list ? value->data.sequence.items.top : first + 1; id > first; id--) {
        json_t *members = node_at(tree, id[-1])->members;
        if (!members)
            return TREE_FAIL(tree, node_at(tree, pair.key)->line, error,
                             "<< takes a mapping, as in '<<: *name', or a list of mappings");
        TRY(take_members(mapping, members, error));
    }
    return STATUS_OK;
}

static enum status resolve_pair(const struct tree *tree, struct node *mapping, json_t *own,
                                yaml_node_pair_t pair, struct error *error)
{
    const struct node *key = node_at(tree, pair.key);
    TRY(resolve_part(tree, mapping, pair.key, key->line, error));
    if (!key->text)
        return TREE_FAIL(tree, key->line, error, "a key cannot be a list or a mapping");
    TRY(resolve_part(tree, mapping, pair.value, key->line, error));
    if (strcmp(key->text, MERGE_KEY) == 0)
        return merge(tree, mapping, pair, error);
    const json_t *earlier = json_object_get(own, key->text);
    if (earlier)
        log_warning("warning: %s, line %d: '%.80s' is ignored, since line %d gives it again",
                    tree->name, tree_entry(tree, earlier).key->line, key->text, key->line);
    json_object_del(own, key->text);
    if (json_object_set_new(own, key->text, json_pack("[ii]", pair.key, pair.value)) != 0)
        return FAIL_MEMORY(error, tree->name);
    return STATUS_OK;
}

/* The mapping's own keys win over merged ones, and a later merge key over an earlier one. */
static enum status resolve_mapping(const struct tree *tree, struct node *mapping, json_t *own,
                                   struct error *error)
{
    const yaml_node_t *source = source_of(tree, mapping);
    mapping->members = json_object();
    for (const yaml_node_pair_t *pair = source->data.mapping.pairs.start;
         pair < source->data.mapping.pairs.top; pair++)
        TRY(resolve_pair(tree, mapping, own, *pair, error));
    TRY(take_members(mapping, own, error));
    mapping->meaning = json_object();
    const char *name;
    json_t *member;
    json_object_foreach (mapping->members, name, member) {
        if (json_object_set(mapping->meaning, name, tree_entry(tree, member).value->meaning) != 0)
            return FAIL_MEMORY(error, tree->name);
    }
    return STATUS_OK;
}

static enum status resolve(const struct tree *tree, struct node *node, struct error *error)
{
    const yaml_node_t *source = source_of(tree, node);
    const char *tag = (const char *)source->tag;
    double number;
    node->values = 1;
    if (source->type == YAML_SEQUENCE_NODE && !node->has_tag)
        return resolve_list(tree, node, error);
    if (source->type == YAML_MAPPING_NODE && !node->has_tag) {
        json_t *own = json_object();
        enum status status = resolve_mapping(tree, node, own, error);
        json_decref(own);
        return status;
    }
    if (source->type == YAML_SCALAR_NODE) {
        node->text = (const char *)source->data.scalar.value;
        node->bytes = source->data.scalar.length;
    }
    if (node->text && strlen(node->text) != node->bytes)
        return TREE_FAIL(tree, node->line, error, "a value holds a zero byte");
    if (!node->has_tag && source->data.scalar.style == YAML_PLAIN_SCALAR_STYLE)
        node->meaning = scalar_resolve(node->text);
    else if (node->text && strcmp(tag, YAML_STR_TAG) == 0)
        node->meaning = json_string(node->text);
    else if (node->text && strcmp(tag, YAML_FLOAT_TAG) == 0 && parse_number(node->text, &number))
        node->meaning = json_real(number);
    else
        return TREE_FAIL(
            tree, node->line, error,
            "cannot apply the tag %.80s; only !!str, and !!float on a number, are read", tag);
    return node->meaning ? STATUS_OK : FAIL_MEMORY(error, tree->name);
}

enum status tree_parse(struct tree *tree, const char *name, const char *text, size_t length,
                       struct error *error)
{
    *tree = (struct tree){.name = name};
    TRY(tree_load(tree, text, length, error));
    return tree->count > 0 ? resolve(tree, tree->nodes, error) : STATUS_OK;
}

void tree_free(struct tree *tree)
{
    for (size_t i = 0; i < tree->count; i++) {
        json_decref(tree->nodes[i].meaning);
        json_decref(tree->nodes[i].members);
    }
    free(tree->nodes);
    yaml_document_delete(&tree->document);
}
