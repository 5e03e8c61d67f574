/* JSON Lines: each line is an object, and one of its fields is a document. Any thread may call. */
#pragma once

#include "worker/bert/text/read/lines.h"

#define RECORDS_USUAL_FIELD "text"

/* Whether a file is JSON Lines, to judge by its name and its first line that is not blank. */
bool records_suspected(const char *name, const struct line *first);

/* Visits the lines of the record's document that are not empty, and then an empty one. `name` is
 * the file's, for messages. */
enum status record_visit(const char *name, const struct line *record, const char *field,
                         line_visitor visit, void *user, struct error *error);
