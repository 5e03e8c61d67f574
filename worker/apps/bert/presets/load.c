/* libyaml's own document loader has no limits, and forgets anchors and whether a tag was written.
 * So its events are taken instead. */
#include "worker/apps/bert/presets/load.h"

#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <yaml.h>

#include "common/base/log.h"
#include "common/base/parse.h"

struct loader {
    const char *file, *text;
    size_t length;
    yaml_parser_t parser;
    yaml_event_t event;
    json_t *anchors; /* nodes, by name */
    json_int_t values, bytes;
};

/* Jansson fails only for want of memory, and takes a NULL for such a failure. */
#define TRY_JSON(call) TRY((call) == 0 ? STATUS_OK : FAIL_MEMORY(error, "the presets"))
#define TRY_SET(node, ...) TRY_JSON(json_object_update_new((node), json_pack(__VA_ARGS__)))

static int line_at(const char *text, size_t offset)
{
    int line = 1;
    for (size_t i = 0; i < offset; i++)
        line += text[i] == '\n';
    return line;
}

static enum status advance(struct loader *loader, struct error *error)
{
    yaml_parser_t *parser = &loader->parser;
    yaml_event_delete(&loader->event);
    if (yaml_parser_parse(parser, &loader->event))
        return STATUS_OK;
    if (parser->error == YAML_MEMORY_ERROR)
        return FAIL_MEMORY(error, "the presets");
    int line = parser->error == YAML_READER_ERROR
                   ? line_at(loader->text, parser->problem_offset)
                   : (int)min_u64(parser->problem_mark.line + 1,
                                  (uint64_t)line_at(loader->text, loader->length - 1));
    int context_line = (int)parser->context_mark.line + 1;
    if (parser->context && context_line < line)
        return FAIL_AT(loader->file, line, error, "%s, %s from line %d", parser->problem,
                       parser->context, context_line);
    bool tab = strstr(parser->problem, "cannot start any token") && strchr(loader->text, '\t');
    return FAIL_AT(loader->file, line, error, "%s%s", parser->problem,
                   tab ? "; YAML is indented with spaces, not tabs" : "");
}

/* What an unquoted word means. To PyYAML, 1e-4 and 1.0e4 are no numbers. */
static json_t *value_of_word(const char *word)
{
    char digits[64] = "", *end = digits;
    if (strlen(word) >= sizeof digits)
        return json_string(word);
    if (fnmatch("@(|~|null|Null|NULL)", word, FNM_EXTMATCH) == 0)
        return json_null();
    if (fnmatch("@([Yy]es|YES|[Tt]rue|TRUE|[Oo]n|ON)", word, FNM_EXTMATCH) == 0)
        return json_true();
    if (fnmatch("@([Nn]o|NO|[Ff]alse|FALSE|[Oo]ff|OFF)", word, FNM_EXTMATCH) == 0)
        return json_false();
    for (const char *at = word; *at; at++)
        if (*at != '_' || at == word)
            *end++ = *at;
    errno = 0;
    long long integer = strtoll(digits, &end, 0);
    if (!*end && !errno)
        return json_integer(integer);
    double real;
    const char *exponent = strpbrk(digits, "eE");
    bool is_real = strchr(digits, '.') && !(exponent && isdigit((uint8_t)exponent[1]));
    return is_real && parse_number(digits, &real) ? json_real(real) : json_string(word);
}

static enum status read_scalar(struct loader *loader, json_t *node, struct error *error)
{
    const char *text = (const char *)loader->event.data.scalar.value;
    const char *tag = (const char *)loader->event.data.scalar.tag;
    double real;
    json_t *value;
    if (strlen(text) != loader->event.data.scalar.length)
        return NODE_FAIL(node, error, "a value holds a zero byte");
    if (!tag && loader->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE)
        value = value_of_word(text);
    else if (!tag || strcmp(tag, YAML_STR_TAG) == 0 || strcmp(tag, "!") == 0)
        value = json_string(text);
    else if (strcmp(tag, YAML_FLOAT_TAG) == 0 && parse_number(text, &real))
        value = json_real(real);
    else
        return NODE_FAIL(node, error, "cannot apply the tag; only !!str, and !!float on a number");
    loader->bytes += (json_int_t)strlen(text);
    TRY_SET(node, "{ssso}", "text", text, "value", value);
    return STATUS_OK;
}

static enum status read_node(struct loader *loader, json_t *node, int depth, struct error *error);

static enum status read_list(struct loader *loader, json_t *node, int depth, struct error *error)
{
    json_auto_t *items = json_array(), *value = json_array();
    while (loader->event.type != YAML_SEQUENCE_END_EVENT) {
        json_auto_t *item = json_object();
        TRY(read_node(loader, item, depth, error));
        TRY_JSON(json_array_append(items, item) || json_array_append(value, NODE_VALUE(item)));
    }
    TRY_SET(node, "{sOsO}", "items", items, "value", value);
    return STATUS_OK;
}

/* Each of `others` overrides a member of its name, and goes last. */
static int override(json_t *members, json_t *others)
{
    const char *key;
    json_t *member;
    json_object_foreach (others, key, member)
        json_object_del(members, key);
    return json_object_update(members, others);
}

/* Of a list of mappings, the first wins. */
static enum status merge(json_t *members, const json_t *source, struct error *error)
{
    const json_t *items = json_object_get(source, "items");
    for (size_t left = items ? json_array_size(items) : 1; left > 0; left--) {
        json_t *others = NODE_MEMBERS(items ? json_array_get(items, left - 1) : source);
        if (!others)
            return NODE_FAIL(source, error,
                             "<< takes a mapping, as in '<<: *name', or a list of mappings");
        TRY_JSON(override(members, others));
    }
    return STATUS_OK;
}

static enum status read_member(struct loader *loader, json_t *merged, json_t *own, int depth,
                               struct error *error)
{
    json_auto_t *key = json_object(), *member = json_object();
    TRY(read_node(loader, key, depth, error));
    const char *name = NODE_TEXT(key);
    if (!name)
        return NODE_FAIL(key, error, "a key cannot be a list or a mapping");
    TRY(read_node(loader, member, depth, error));
    TRY_SET(member, "{si}", "line", NODE_LINE(key));
    if (strcmp(name, "<<") == 0)
        return merge(merged, member, error);
    if (json_object_get(own, name))
        log_warning("warning: %s, line %d: '%.80s' is ignored, since line %d gives it again",
                    loader->file, NODE_LINE(json_object_get(own, name)), name, NODE_LINE(key));
    json_object_del(own, name);
    TRY_JSON(json_object_set(own, name, member));
    return STATUS_OK;
}

/* The mapping's own keys win over merged ones, and a later merge key over an earlier one. */
static enum status read_mapping(struct loader *loader, json_t *node, int depth, struct error *error)
{
    json_auto_t *members = json_object(), *own = json_object(), *value = json_object();
    while (loader->event.type != YAML_MAPPING_END_EVENT)
        TRY(read_member(loader, members, own, depth, error));
    TRY_JSON(override(members, own));
    const char *key;
    json_t *member;
    json_object_foreach (members, key, member)
        TRY_JSON(json_object_set(value, key, NODE_VALUE(member)));
    TRY_SET(node, "{sOsO}", "members", members, "value", value);
    return STATUS_OK;
}

static enum status read_alias(struct loader *loader, json_t *node, struct error *error)
{
    json_t *named = json_object_get(loader->anchors, (char *)loader->event.data.alias.anchor);
    if (!named)
        return NODE_FAIL(node, error, "an alias, *NAME, needs a value marked &NAME before it");
    if (!NODE_VALUE(named))
        return NODE_FAIL(node, error, "an alias stands within the value that it names");
    TRY_JSON(json_object_update_missing(node, named));
    loader->values += json_integer_value(json_object_get(named, "values"));
    loader->bytes += json_integer_value(json_object_get(named, "bytes"));
    return STATUS_OK;
}

/* The first events of scalars, lists and mappings all begin with an anchor and a tag. */
static enum status read_value(struct loader *loader, json_t *node, int depth, struct error *error)
{
    const char *anchor = (const char *)loader->event.data.scalar.anchor;
    if (anchor && json_object_get(loader->anchors, anchor))
        return NODE_FAIL(node, error, "this anchor is defined twice");
    if (anchor)
        TRY_JSON(json_object_set(loader->anchors, anchor, node) ||
                 json_object_set_new(node, "anchor", json_string(anchor)));
    loader->values++;
    if (loader->event.type == YAML_SCALAR_EVENT)
        return read_scalar(loader, node, error);
    if (loader->event.data.scalar.tag)
        return NODE_FAIL(node, error, "cannot apply a tag to a list or a mapping");
    if (depth == YAML_MAX_DEPTH)
        return NODE_FAIL(node, error, "nested more than %d deep", YAML_MAX_DEPTH);
    bool is_list = loader->event.type == YAML_SEQUENCE_START_EVENT;
    TRY(advance(loader, error));
    return (is_list ? read_list : read_mapping)(loader, node, depth + 1, error);
}

/* Takes the node's events, from the current one on. */
static enum status read_node(struct loader *loader, json_t *node, int depth, struct error *error)
{
    json_int_t values = loader->values, bytes = loader->bytes;
    TRY_SET(node, "{sosi}", "file", json_string_nocheck(loader->file), "line",
            (int)loader->event.start_mark.line + 1);
    TRY(loader->event.type == YAML_ALIAS_EVENT ? read_alias(loader, node, error)
                                               : read_value(loader, node, depth, error));
    if (loader->values > YAML_MAX_VALUES || loader->bytes > YAML_MAX_BYTES)
        return NODE_FAIL(node, error,
                         "with its aliases written out, the file would pass %d values or %d MiB",
                         YAML_MAX_VALUES, (int)(YAML_MAX_BYTES / MIB));
    TRY_SET(node, "{sIsI}", "values", loader->values - values, "bytes", loader->bytes - bytes);
    return advance(loader, error);
}

static enum status read_document(struct loader *loader, json_t *root, struct error *error)
{
    while (loader->event.type != YAML_STREAM_END_EVENT) {
        bool starts_document = loader->event.type == YAML_DOCUMENT_START_EVENT;
        if (starts_document && NODE_VALUE(root))
            return FAIL_AT(loader->file, (int)loader->event.start_mark.line + 1, error,
                           "a second document; remove the '---'");
        TRY(advance(loader, error));
        if (starts_document)
            TRY(read_node(loader, root, 0, error));
    }
    return STATUS_OK;
}

enum status node_load(json_t *root, const char *file, const char *text, size_t length,
                      struct error *error)
{
    json_auto_t *anchors = json_object();
    struct loader loader = {file, text, length, .anchors = anchors};
    if (!yaml_parser_initialize(&loader.parser))
        return FAIL_MEMORY(error, "the presets");
    yaml_parser_set_input_string(&loader.parser, (const unsigned char *)text, length);
    enum status status = read_document(&loader, root, error);
    yaml_event_delete(&loader.event);
    yaml_parser_delete(&loader.parser);
    return status;
}
