/* WikiExtractor's default output, in which each article lies between a line <doc id="..." ...> and
 * a line </doc>. Any thread may call. */
#pragma once

#include "worker/apps/bert/text/read/lines.h"

bool articles_start(const struct line *line);

/* Visits an empty line for a tag, nothing for an empty line, and any other with its escapes undone.
 */
enum status articles_visit(const struct line *line, line_visitor visit, void *user,
                           struct error *error);
