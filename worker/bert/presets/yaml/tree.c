/* The tree is built from libyaml's events, so that a limit stops the reading where it is passed. */
#include "worker/bert/presets/yaml/tree.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

#include "common/base/parse.h"
#include "worker/bert/presets/yaml/merge.h"
#include "worker/bert/presets/yaml/scalar.h"
#include "worker/bert/text/array.h"

struct extent {
    size_t values, bytes;
};

struct anchor {
    const struct node *node;
    struct extent extent;
};

/* A list or a mapping whose end has not come yet. */
struct frame {
    struct node *node;
    const struct node *key; /* that awaits its value */
    json_t *anchor;         /* its name, or NULL */
    struct extent before;
};

struct builder {
    struct tree *tree;
    struct frame frames[TREE_MAX_DEPTH];
    int depth;
    struct extent extent; /* of all that has been read */

    json_t *anchor_indices; /* by name */
    struct anchor *anchors;
    size_t anchor_count, anchor_capacity;
};

const struct node *node_get(const struct node *mapping, const char *key)
{
    for (size_t i = 0; mapping->kind == NODE_MAPPING && i < mapping->count; i++)
        if (strcmp(mapping->entries[i].key->text, key) == 0)
            return mapping->entries[i].value;
    return NULL;
}

enum status node_append(struct node *node, struct entry entry, struct error *error)
{
    if (!ARRAY_RESERVE(node->entries, node->capacity, node->count + 1))
        return FAIL_MEMORY(error, "the presets");
    node->entries[node->count++] = entry;
    return STATUS_OK;
}

/* ---- Values ---- */

static enum status grow(struct builder *builder, struct extent by, int line, struct error *error)
{
    builder->extent.values += by.values;
    builder->extent.bytes += by.bytes;
    if (builder->extent.values <= TREE_MAX_VALUES && builder->extent.bytes <= TREE_MAX_BYTES)
        return STATUS_OK;
    return TREE_FAIL(builder->tree, line, error,
                     "with its aliases written out, the file would pass %d values or %d MiB",
                     TREE_MAX_VALUES, (int)(TREE_MAX_BYTES / MIB));
}

static enum status new_node(struct builder *builder, enum node_kind kind, int line, size_t bytes,
                            struct node **node, struct error *error)
{
    struct tree *tree = builder->tree;
    TRY(grow(builder, (struct extent){1, bytes}, line, error));
    *node = malloc(sizeof **node);
    if (!*node)
        return FAIL_MEMORY(error, tree->name);
    **node = (struct node){.kind = kind, .line = line, .older = tree->newest};
    tree->newest = *node;
    return STATUS_OK;
}

/* `node` is complete, and began when the extent was `before`. */
static enum status set_anchor(struct builder *builder, const char *name, const struct node *node,
                              struct extent before, struct error *error)
{
    if (!name)
        return STATUS_OK;
    if (json_object_get(builder->anchor_indices, name))
        return TREE_FAIL(builder->tree, node->line, error, "the anchor &%.80s is defined twice",
                         name);
    size_t index = builder->anchor_count;
    if (!ARRAY_RESERVE(builder->anchors, builder->anchor_capacity, index + 1) ||
        json_object_set_new(builder->anchor_indices, name, json_integer((json_int_t)index)) != 0)
        return FAIL_MEMORY(error, builder->tree->name);
    struct extent now = builder->extent;
    builder->anchors[builder->anchor_count++] =
        (struct anchor){node, {now.values - before.values, now.bytes - before.bytes}};
    return STATUS_OK;
}

/* Gives a complete value to the list or mapping around it. */
static enum status attach(struct builder *builder, const struct node *node, int line,
                          struct error *error)
{
    if (builder->depth == 0) {
        builder->tree->root = node;
        return STATUS_OK;
    }
    struct frame *frame = &builder->frames[builder->depth - 1];
    if (frame->node->kind == NODE_MAPPING && !frame->key) {
        if (node->kind != NODE_SCALAR)
            return TREE_FAIL(builder->tree, line, error, "a key cannot be a list or a mapping");
        frame->key = node;
        return STATUS_OK;
    }
    struct entry entry = {frame->key, node};
    frame->key = NULL;
    return node_append(frame->node, entry, error);
}

static enum status refuse_tag(const struct builder *builder, const yaml_char_t *tag, int line,
                              struct error *error)
{
    return TREE_FAIL(builder->tree, line, error,
                     "cannot apply the tag %.80s; only !!str, and !!float on a number, are read",
                     (const char *)tag);
}

static enum status interpret(const struct builder *builder, struct node *node,
                             const yaml_event_t *event, struct error *error)
{
    const char *tag = (const char *)event->data.scalar.tag;
    double number;
    if (!tag && event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE)
        node->meaning = scalar_resolve(node->text);
    else if (!tag || strcmp(tag, YAML_STR_TAG) == 0)
        node->meaning = json_string(node->text);
    else if (strcmp(tag, YAML_FLOAT_TAG) == 0 && parse_number(node->text, &number))
        node->meaning = json_real(number);
    else
        return refuse_tag(builder, event->data.scalar.tag, node->line, error);
    return node->meaning ? STATUS_OK : FAIL_MEMORY(error, builder->tree->name);
}

static enum status take_scalar(struct builder *builder, const yaml_event_t *event, int line,
                               struct error *error)
{
    const char *text = (const char *)event->data.scalar.value;
    struct extent before = builder->extent;
    if (strlen(text) != event->data.scalar.length)
        return TREE_FAIL(builder->tree, line, error, "a value holds a zero byte");
    struct node *node;
    TRY(new_node(builder, NODE_SCALAR, line, strlen(text), &node, error));
    node->text = strdup(text);
    if (!node->text)
        return FAIL_MEMORY(error, builder->tree->name);
    TRY(interpret(builder, node, event, error));
    TRY(set_anchor(builder, (const char *)event->data.scalar.anchor, node, before, error));
    return attach(builder, node, line, error);
}

/* An anchor counts from the end of its value, so nothing can contain itself. */
static enum status take_alias(struct builder *builder, const char *name, int line,
                              struct error *error)
{
    const json_t *index = json_object_get(builder->anchor_indices, name);
    if (!index || !builder->anchors)
        return TREE_FAIL(builder->tree, line, error,
                         "*%.80s needs a value marked &%.80s that ends before it", name, name);
    const struct anchor *anchor = &builder->anchors[json_integer_value(index)];
    TRY(grow(builder, anchor->extent, line, error));
    return attach(builder, anchor->node, line, error);
}

static enum status begin(struct builder *builder, enum node_kind kind, const yaml_char_t *anchor,
                         const yaml_char_t *tag, int line, struct error *error)
{
    if (tag)
        return refuse_tag(builder, tag, line, error);
    if (builder->depth == TREE_MAX_DEPTH)
        return TREE_FAIL(builder->tree, line, error, "nested more than %d deep", TREE_MAX_DEPTH);
    struct frame *frame = &builder->frames[builder->depth++];
    *frame = (struct frame){.anchor = json_string((const char *)anchor), .before = builder->extent};
    return new_node(builder, kind, line, 0, &frame->node, error);
}

static enum status gather_meaning(struct node *node, struct error *error)
{
    node->meaning = node->kind == NODE_LIST ? json_array() : json_object();
    int failed = !node->meaning;
    for (size_t i = 0; i < node->count; i++) {
        const struct entry *entry = &node->entries[i];
        failed |= entry->key
                      ? json_object_set(node->meaning, entry->key->text, entry->value->meaning)
                      : json_array_append(node->meaning, entry->value->meaning);
    }
    return failed ? FAIL_MEMORY(error, "the presets") : STATUS_OK;
}

static enum status end(struct builder *builder, struct error *error)
{
    struct frame *frame = &builder->frames[builder->depth - 1];
    struct node *node = frame->node;
    assert(node);
    if (node->kind == NODE_MAPPING)
        TRY(merge_resolve(builder->tree, node, error));
    TRY(gather_meaning(node, error));
    TRY(set_anchor(builder, json_string_value(frame->anchor), node, frame->before, error));
    json_decref(frame->anchor);
    builder->depth--;
    return attach(builder, node, node->line, error);
}

/* ---- Events ---- */

static enum status take_event(struct builder *builder, const yaml_event_t *event,
                              struct error *error)
{
    int line = (int)event->start_mark.line + 1;
    switch (event->type) {
    case YAML_DOCUMENT_START_EVENT:
        if (builder->tree->root)
            return TREE_FAIL(builder->tree, line, error, "a second document; remove the '---'");
        return STATUS_OK;
    case YAML_SCALAR_EVENT:
        return take_scalar(builder, event, line, error);
    case YAML_ALIAS_EVENT:
        return take_alias(builder, (const char *)event->data.alias.anchor, line, error);
    case YAML_SEQUENCE_START_EVENT:
        return begin(builder, NODE_LIST, event->data.sequence_start.anchor,
                     event->data.sequence_start.tag, line, error);
    case YAML_MAPPING_START_EVENT:
        return begin(builder, NODE_MAPPING, event->data.mapping_start.anchor,
                     event->data.mapping_start.tag, line, error);
    case YAML_SEQUENCE_END_EVENT:
    case YAML_MAPPING_END_EVENT:
        return end(builder, error);
    default:
        return STATUS_OK;
    }
}

static int line_at(const char *text, size_t offset)
{
    int line = 1;
    for (size_t i = 0; i < offset; i++)
        line += text[i] == '\n';
    return line;
}

static enum status explain(const struct tree *tree, const yaml_parser_t *parser, const char *text,
                           size_t length, struct error *error)
{
    if (parser->error == YAML_MEMORY_ERROR)
        return FAIL_MEMORY(error, tree->name);
    if (parser->error == YAML_READER_ERROR)
        return TREE_FAIL(tree, line_at(text, parser->problem_offset), error, "%s", parser->problem);
    int line = (int)min_u64(parser->problem_mark.line + 1, (uint64_t)line_at(text, length - 1));
    int context_line = (int)parser->context_mark.line + 1;
    if (parser->context && context_line < line)
        return TREE_FAIL(tree, line, error, "%s, %s from line %d", parser->problem, parser->context,
                         context_line);
    bool tab = strstr(parser->problem, "cannot start any token") && strchr(text, '\t');
    return TREE_FAIL(tree, line, error, "%s%s", parser->problem,
                     tab ? "; YAML is indented with spaces, not tabs" : "");
}

static enum status build(struct builder *builder, yaml_parser_t *parser, const char *text,
                         size_t length, struct error *error)
{
    yaml_parser_set_input_string(parser, (const unsigned char *)text, length);
    for (bool ended = false; !ended;) {
        yaml_event_t event;
        if (!yaml_parser_parse(parser, &event))
            return explain(builder->tree, parser, text, length, error);
        ended = event.type == YAML_STREAM_END_EVENT;
        enum status status = take_event(builder, &event, error);
        yaml_event_delete(&event);
        TRY(status);
    }
    return STATUS_OK;
}

enum status tree_parse(struct tree *tree, const char *name, const char *text, size_t length,
                       struct error *error)
{
    *tree = (struct tree){.name = name};
    yaml_parser_t parser;
    if (!yaml_parser_initialize(&parser))
        return FAIL_MEMORY(error, name);
    struct builder builder = {.tree = tree, .anchor_indices = json_object()};
    enum status status = build(&builder, &parser, text, length, error);
    for (int i = 0; i < builder.depth; i++)
        json_decref(builder.frames[i].anchor);
    json_decref(builder.anchor_indices);
    free(builder.anchors);
    yaml_parser_delete(&parser);
    return status;
}

void tree_free(struct tree *tree)
{
    for (struct node *node = tree->newest, *older; node; node = older) {
        older = node->older;
        json_decref(node->meaning);
        free(node->entries);
        free(node->text);
        free(node);
    }
}
