#include "worker/apps/bert/presets/yaml/load.h"

#include "worker/apps/bert/text/array.h"

enum status tree_check_size(const struct tree *tree, size_t values, size_t bytes, int line,
                            struct error *error)
{
    if (values <= TREE_MAX_VALUES && bytes <= TREE_MAX_BYTES)
        return STATUS_OK;
    return TREE_FAIL(tree, line, error,
                     "with its aliases written out, the file would pass %d values or %d MiB",
                     TREE_MAX_VALUES, (int)(TREE_MAX_BYTES / MIB));
}

static enum status add_node(struct tree *tree, int line, bool has_anchor, bool has_tag,
                            struct error *error)
{
    if (!ARRAY_RESERVE(tree->nodes, tree->capacity, tree->count + 1))
        return FAIL_MEMORY(error, tree->name);
    tree->nodes[tree->count++] = (struct node){line, has_anchor, .has_tag = has_tag};
    return tree_check_size(tree, tree->count, 0, line, error);
}

/* The loader has no limits of its own, and forgets anchors and whether a tag was written. So the
 * events are looked over first; the loader makes its nodes in their order. */
static enum status take_event(struct tree *tree, const yaml_event_t *event, int *depth,
                              struct error *error)
{
    int line = (int)event->start_mark.line + 1;
    if (event->type == YAML_DOCUMENT_START_EVENT && tree->count > 0)
        return TREE_FAIL(tree, line, error, "a second document; remove the '---'");
    if (event->type == YAML_SCALAR_EVENT)
        return add_node(tree, line, event->data.scalar.anchor, event->data.scalar.tag, error);
    *depth -= event->type == YAML_SEQUENCE_END_EVENT || event->type == YAML_MAPPING_END_EVENT;
    if (event->type != YAML_SEQUENCE_START_EVENT && event->type != YAML_MAPPING_START_EVENT)
        return STATUS_OK;
    if (++*depth > TREE_MAX_DEPTH)
        return TREE_FAIL(tree, line, error, "nested more than %d deep", TREE_MAX_DEPTH);
    /* A list's event begins with the same members. */
    return add_node(tree, line, event->data.mapping_start.anchor, event->data.mapping_start.tag,
                    error);
}

static enum status look_over(struct tree *tree, yaml_parser_t *parser, struct error *error)
{
    int depth = 0;
    for (yaml_event_t event; yaml_parser_parse(parser, &event) && event.type != YAML_NO_EVENT;) {
        enum status status = take_event(tree, &event, &depth, error);
        yaml_event_delete(&event);
        TRY(status);
    }
    return STATUS_OK;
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
    if (parser->error == YAML_COMPOSER_ERROR)
        return TREE_FAIL(tree, line, error, "%s",
                         parser->context ? "this anchor is defined twice"
                                         : "an alias, *NAME, needs a value marked &NAME before it");
    int context_line = (int)parser->context_mark.line + 1;
    if (parser->context && context_line < line)
        return TREE_FAIL(tree, line, error, "%s, %s from line %d", parser->problem, parser->context,
                         context_line);
    bool tab = strstr(parser->problem, "cannot start any token") && strchr(text, '\t');
    return TREE_FAIL(tree, line, error, "%s%s", parser->problem,
                     tab ? "; YAML is indented with spaces, not tabs" : "");
}

enum status tree_load(struct tree *tree, const char *text, size_t length, struct error *error)
{
    enum status status = STATUS_OK;
    for (int pass = 0; pass < 2 && !status; pass++) {
        yaml_parser_t parser;
        if (!yaml_parser_initialize(&parser))
            return FAIL_MEMORY(error, tree->name);
        yaml_parser_set_input_string(&parser, (const unsigned char *)text, length);
        if (pass == 0)
            status = look_over(tree, &parser, error);
        else
            yaml_parser_load(&parser, &tree->document);
        if (parser.error)
            status = explain(tree, &parser, text, length, error);
        yaml_parser_delete(&parser);
    }
    return status;
}
