/* JSON Lines: each line is an object, and one of its fields is a document. Any thread may call. */
#pragma once

#include "worker/apps/bert/text/read/lines.h"

/* Visits the record's document, as document_visit() does. `name` is the file's, for messages. */
enum status record_visit(const char *name, const struct line *record, const char *field,
                         line_visitor visit, void *user, struct error *error);
