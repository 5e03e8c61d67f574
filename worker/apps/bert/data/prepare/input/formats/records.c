#include "worker/apps/bert/data/prepare/input/formats/records.h"

#include <float.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>

#include "worker/apps/bert/data/prepare/input/formats/format.h"

/* Other fields may hold numbers of any size, and text may hold zeros. */
enum {
    PARSER_FLAGS = JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL
};

#define ESCAPE_LENGTH (sizeof "\\u0000" - 1)

/* Whether the text starts with \uDXYZ, where X is one of `digits`. */
static bool is_surrogate(const char *text, const char *digits)
{
    return (starts_with(text, "\\ud") || starts_with(text, "\\uD")) &&
           strnlen(text, ESCAPE_LENGTH) == ESCAPE_LENGTH && strchr(digits, text[3]);
}

/* Within a string: how many bytes go together, and what replaces them, if anything. */
static size_t mend_character(const char *text, const char **replacement)
{
    if (is_surrogate(text, "89abAB") && is_surrogate(text + ESCAPE_LENGTH, "cdefCDEF"))
        return 2 * ESCAPE_LENGTH;
    if (!is_surrogate(text, "89abcdefABCDEF") && !starts_with(text, "\\u0000"))
        return text[0] == '\\' && text[1] ? 2 : 1;
    *replacement = text[2] == '0' ? "\\ufffd" : ""; /* tokenizers treat that as a zero */
    return ESCAPE_LENGTH;
}

/* Likewise outside strings. */
static size_t mend_number(const char *text, const char **replacement)
{
    size_t sign = text[0] == '-', digits = strspn(text + sign, "0123456789");
    size_t word = starts_with(text + sign, "NaN")        ? 3
                  : starts_with(text + sign, "Infinity") ? 8
                                                         : 0;
    if (word || digits > DBL_MAX_10_EXP)
        *replacement = word ? "null" : "0";
    return max_u64(sign + digits + word, 1);
}

/* Rewrites what Python's json.dumps() allows and Jansson does not: NaN, Infinity, vast integers,
 * half of a surrogate pair, and a zero in a key. json-c takes those, but damages other characters.
 * Returns the new length, which is less than twice the old. */
static size_t mend(const struct line *record, char *mended)
{
    char *end = mended;
    bool in_string = false;
    for (size_t at = 0, size; at < record->length; at += size) {
        const char *text = record->text + at, *replacement = NULL;
        size = in_string ? mend_character(text, &replacement) : mend_number(text, &replacement);
        in_string ^= *text == '"';
        end = replacement ? stpcpy(end, replacement) : mempcpy(end, text, size);
    }
    return (size_t)(end - mended);
}

static enum status parse(const struct line *record, json_t **object, json_error_t *problem,
                         struct error *error)
{
    *object = json_loadb(record->text, record->length, PARSER_FLAGS, problem);
    if (*object)
        return STATUS_OK;
    char *mended = malloc(2 * record->length);
    if (!mended)
        return FAIL_MEMORY(error, "a record");
    *object = json_loadb(mended, mend(record, mended), PARSER_FLAGS, problem);
    free(mended);
    return STATUS_OK;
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
                "no field \"%s\"; name the one that holds the text with --text-field (%s%s)", field,
                length ? "this line has " : "this line has no string", keys);
}

/* The text lasts as long as `*object`, which the caller must release whatever the result. */
static enum status find_text(const struct line *record, const char *field, json_t **object,
                             const json_t **text, struct error *error)
{
    json_error_t problem;
    TRY(parse(record, object, &problem, error));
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
        status =
            document_visit(json_string_value(text), json_string_length(text), visit, user, error);
    json_decref(object);
    return status;
}
