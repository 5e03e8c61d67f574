#include "worker/bert/data/prepare/input/records.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <jansson.h>
#include <string.h>

/* Other fields may hold numbers of any size, and text may hold zeros. */
enum {
    PARSER_FLAGS = JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL
};

static const char *after_blanks(const char *text)
{
    return text + strspn(text, " \t");
}

bool records_suspected(const char *name, const struct line *first)
{
    const char *text = after_blanks(first->text);
    return (text[0] == '{' && *after_blanks(text + 1) == '"') ||
           fnmatch("*.@(json|jsonl|ndjson)?(.gz)", name, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static enum status refuse_missing_field(json_t *object, const char *field, struct error *error)
{
    char keys[200] = "";
    size_t length = 0;
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value) {
        if (json_is_string(value) && length < sizeof keys)
            length += (size_t)snprintf(keys + length, sizeof keys - length, "%s\"%s\"",
                                       length ? ", " : "", key);
    }
    return FAIL(error, STATUS_ARGUMENT,
                "no field \"%s\"; name the one that holds the text with --json-field (%s%s)", field,
                length ? "this line has " : "this line has no string", keys);
}

/* The text lasts as long as `*object`, which the caller must release whatever the result. */
static enum status find_text(const struct line *record, const char *field, json_t **object,
                             const json_t **text, struct error *error)
{
    json_error_t problem;
    *object = json_loadb(record->text, record->length, PARSER_FLAGS, &problem);
    if (!*object && json_error_code(&problem) == json_error_stack_overflow)
        return FAIL(error, STATUS_ARGUMENT, "nested more than %d deep", JSON_PARSER_MAX_DEPTH);
    if (!json_is_object(*object))
        return FAIL(error, STATUS_ARGUMENT,
                    "%s; JSON Lines has one whole object on each line, and --plain-text reads a "
                    "file that only looks like it",
                    *object ? "not an object" : problem.text);
    *text = json_object_get(*object, field);
    if (!*text)
        return refuse_missing_field(*object, field, error);
    if (!json_is_string(*text) && !json_is_null(*text))
        return FAIL(error, STATUS_ARGUMENT, "the field \"%s\" is not a string", field);
    return STATUS_OK;
}

static enum status visit_text(const json_t *string, line_visitor visit, void *user,
                              struct error *error)
{
    const char *text = json_string_value(string);
    for (size_t at = 0, size = json_string_length(string); at < size;) {
        const char *stop = memchr(text + at, '\n', size - at);
        struct line line = {text + at, .length = (stop ? (size_t)(stop - text) : size) - at};
        if (line.length > 0)
            TRY(visit(user, &line, error));
        at += line.length + 1;
    }
    return visit(user, &(struct line){.text = ""}, error);
}

enum status record_visit(const char *name, const struct line *record, const char *field,
                         line_visitor visit, void *user, struct error *error)
{
    if (line_is_blank(record))
        return STATUS_OK;
    json_t *object;
    const json_t *text;
    enum status status = find_text(record, field, &object, &text, error);
    if (status)
        error_prefix(error, "%s, line %" PRIu64 ": ", name, record->number);
    else
        status = visit_text(text, visit, user, error);
    json_decref(object);
    return status;
}
