/* A JSON object that people edit, kept with its text so that a complaint can name a line. A key
 * such as "model.type" is one within another. */
#pragma once

#include <jansson.h>
#include <limits.h>
#include <stdbool.h>

#include "common/base/status.h"

#define CONFIG_MAX_BYTES (4 * MIB)

struct document {
    char path[PATH_MAX];
    char *text;
    json_t *root; /* every number is a real */
};

/* Whatever the result, the document must be freed. A zeroed one may be, and has no keys. */
enum status document_read(struct document *document, const char *path, uint64_t max_bytes,
                          struct error *error);
void document_free(struct document *document);

/* NULL if the key is missing. */
json_t *document_get(const struct document *document, const char *key);

/* Puts the file, and the line of the key if it is there, in front of the message. */
enum status document_blame(const struct document *document, const char *key, struct error *error);

/* Fails with: FILE, line N: KEY is VALUE, but `complaint`. */
enum status document_refuse(const struct document *document, const char *key, const char *complaint,
                            struct error *error);

/* Whether the key is there, with one of the values of a JSON list. */
bool document_is_among(const struct document *document, const char *key, const char *list);

/* A key that could ask for what we do not do, and the values, as a JSON list, that do not. */
struct fixed_key {
    const char *key, *allowed, *complaint;
};

/* Passes a key that is missing. */
enum status document_check_fixed(const struct document *document, const struct fixed_key *keys,
                                 size_t count, struct error *error);

/* A top-level key is known if it is among `keys` or the `patterns`, or is a comment, such as one
 * that starts with _. Of the others, `suspects` are refused and the rest get a notice. Patterns are
 * a shell's, with spaces between them. */
enum status document_check_known(const struct document *document, const struct fixed_key *keys,
                                 size_t count, const char *patterns, const char *suspects,
                                 struct error *error);
