/* A small JSON object that people edit, kept with its text so that a complaint can name a line. */
#pragma once

#include <jansson.h>

#include "worker/bert/text/read/whole.h"

struct document {
    const char *path; /* the caller's */
    struct whole_text whole;
    json_t *root; /* every number is a real */
};

/* Whatever the result, the document must be freed. */
enum status document_read(struct document *document, const char *path, struct error *error);
void document_free(struct document *document);

/* Puts the file, and the line of a top-level key if it is there, in front of the message. */
enum status document_blame(const struct document *document, const char *key, struct error *error);

/* Fails with: FILE, line N: KEY is VALUE, but `complaint`. */
enum status document_refuse(const struct document *document, const char *key, const char *complaint,
                            struct error *error);
