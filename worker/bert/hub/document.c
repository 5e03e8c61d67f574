#include "worker/bert/hub/document.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum status document_read(struct document *document, const char *path, struct error *error)
{
    *document = (struct document){.path = path};
    TRY(whole_text_read(path, &document->whole, error));
    /* Without its last line end, a file that stops short is reported on a line that it has. */
    size_t length = document->whole.length - (document->whole.length > 0);
    /* Transformers writes "no limit" as an integer of 31 digits. */
    size_t flags = JSON_REJECT_DUPLICATES | JSON_DECODE_INT_AS_REAL;
    json_error_t problem;
    document->root = json_loadb(document->whole.text, length, flags, &problem);
    if (!document->root)
        return FAIL(error, STATUS_ARGUMENT, "%s, line %d: %s", path, problem.line, problem.text);
    if (!json_is_object(document->root))
        return FAIL(error, STATUS_ARGUMENT, "%s, line 1: a list, where an object belongs", path);
    return STATUS_OK;
}

void document_free(struct document *document)
{
    json_decref(document->root);
    free(document->whole.text);
}

static const char *closing_quote(const char *at)
{
    for (at++; *at != '"'; at++)
        at += *at == '\\';
    return at;
}

static bool spells_key(const char *opening, const char *closing, const char *key)
{
    size_t length = (size_t)(closing - opening) - 1;
    return length == strlen(key) && memcmp(opening + 1, key, length) == 0 &&
           closing[1 + strspn(closing + 1, " \t\r\n")] == ':';
}

/* Jansson keeps no positions. It has accepted the text, so every string ends. */
static int line_of(const char *text, const char *key)
{
    int line = 1, depth = 0;
    for (const char *at = text; *at; at++) {
        line += *at == '\n';
        depth += (*at == '{') - (*at == '}');
        if (*at != '"')
            continue;
        const char *closing = closing_quote(at);
        if (depth == 1 && spells_key(at, closing, key))
            return line;
        at = closing;
    }
    return 0;
}

enum status document_blame(const struct document *document, const char *key, struct error *error)
{
    int line = line_of(document->whole.text, key);
    if (line)
        error_prefix(error, "%s, line %d: ", document->path, line);
    else
        error_prefix(error, "%s: ", document->path);
    return error->status;
}

enum status document_refuse(const struct document *document, const char *key, const char *complaint,
                            struct error *error)
{
    char *value =
        json_dumps(json_object_get(document->root, key), JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    if (!value)
        return FAIL_MEMORY(error, document->path);
    error_set(error, STATUS_ARGUMENT, "%s is %.80s, but %s", key, value, complaint);
    free(value);
    return document_blame(document, key, error);
}
