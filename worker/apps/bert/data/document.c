#include "worker/apps/bert/data/document.h"

#include <fnmatch.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "worker/apps/bert/text/read/lines.h"

/* Transformers writes "no limit" as an integer of 31 digits. */
#define JSON_FLAGS (JSON_REJECT_DUPLICATES | JSON_DECODE_INT_AS_REAL)

#define COMMENT_KEYS "_* comment comments description note notes remark remarks"

enum status document_read(struct document *document, const char *path, uint64_t max_bytes,
                          struct error *error)
{
    *document = (struct document){0};
    snprintf(document->path, sizeof document->path, "%s", path);
    size_t length;
    TRY(lines_read_all(path, max_bytes, &document->text, &length, error));
    json_error_t problem;
    /* Without its last line end, a file that stops short is reported on a line that it has. */
    document->root = json_loadb(document->text, length - (length > 0), JSON_FLAGS, &problem);
    if (!document->root)
        return FAIL(error, STATUS_ARGUMENT, "%s, line %d: %s", path, problem.line, problem.text);
    if (!json_is_object(document->root))
        return FAIL(error, STATUS_ARGUMENT, "%s, line 1: a list, where an object belongs", path);
    return STATUS_OK;
}

void document_free(struct document *document)
{
    json_decref(document->root);
    free(document->text);
}

/* The length of the top-level key that `key` starts with. */
static size_t outer_length(const struct document *document, const char *key)
{
    return json_object_get(document->root, key) ? strlen(key) : strcspn(key, ".");
}

json_t *document_get(const struct document *document, const char *key)
{
    size_t length = outer_length(document, key);
    json_t *outer = json_object_getn(document->root, key, length);
    return key[length] ? json_object_get(outer, key + length + 1) : outer;
}

/* Jansson keeps no positions, but tells the line of a repeated key. So the key is put in again, at
 * the start of the object. */
static int line_of(const struct document *document, const char *key)
{
    const char *text = document->text;
    json_auto_t *name = json_stringn(key, outer_length(document, key));
    char *quoted = json_dumps(name, JSON_ENCODE_ANY), *doubled;
    int brace = (int)strcspn(text, "{");
    json_error_t problem = {0};
    if (quoted && asprintf(&doubled, "%.*s{%s:0,%s", brace, text, quoted, text + brace + 1) >= 0) {
        json_decref(json_loads(doubled, JSON_FLAGS, &problem));
        free(doubled);
    }
    free(quoted);
    return json_error_code(&problem) == json_error_duplicate_key ? problem.line : 0;
}

enum status document_blame(const struct document *document, const char *key, struct error *error)
{
    int line = json_is_object(document->root) ? line_of(document, key) : 0;
    if (line)
        error_prefix(error, "%s, line %d: ", document->path, line);
    else
        error_prefix(error, "%s: ", document->path);
    return error->status;
}

enum status document_refuse(const struct document *document, const char *key, const char *complaint,
                            struct error *error)
{
    const json_t *value = document_get(document, key);
    char *text = value ? json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)) : NULL;
    if (value && !text)
        return FAIL_MEMORY(error, document->path);
    error_set(error, STATUS_ARGUMENT, "%.80s is %.80s, but %s", key, text ? text : "missing",
              complaint);
    free(text);
    return document_blame(document, key, error);
}

bool document_is_among(const struct document *document, const char *key, const char *list)
{
    const json_t *value = document_get(document, key);
    json_t *allowed = json_loads(list, JSON_FLAGS, NULL);
    bool found = false;
    for (size_t i = 0; i < json_array_size(allowed); i++)
        found |= json_equal(value, json_array_get(allowed, i));
    json_decref(allowed);
    return found;
}

enum status document_check_fixed(const struct document *document, const struct fixed_key *keys,
                                 size_t count, struct error *error)
{
    for (size_t i = 0; i < count; i++) {
        const char *key = keys[i].key;
        if (document_get(document, key) && !document_is_among(document, key, keys[i].allowed))
            return document_refuse(document, key, keys[i].complaint, error);
    }
    return STATUS_OK;
}

static bool matches_any(const char *key, const char *patterns)
{
    for (size_t length; *patterns; patterns += length + (patterns[length] == ' ')) {
        char pattern[64];
        length = strcspn(patterns, " ");
        snprintf(pattern, sizeof pattern, "%.*s", (int)length, patterns);
        if (fnmatch(pattern, key, 0) == 0)
            return true;
    }
    return false;
}

enum status document_check_known(const struct document *document, const struct fixed_key *keys,
                                 size_t count, const char *patterns, const char *suspects,
                                 struct error *error)
{
    const char *key;
    json_t *value;
    json_object_foreach (document->root, key, value) {
        bool known = matches_any(key, COMMENT_KEYS) || matches_any(key, patterns);
        for (size_t i = 0; i < count; i++)
            known |= strcmp(key, keys[i].key) == 0;
        if (!known && matches_any(key, suspects))
            return document_refuse(document, key,
                                   "gradsum does not implement this key, which may change the "
                                   "result; if it does not, remove it or start its name with _",
                                   error);
        if (!known)
            log_warning("note: %s: %.80s has no effect, as in Transformers", document->path, key);
    }
    return STATUS_OK;
}
