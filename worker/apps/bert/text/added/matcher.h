/* Does a scanner's work when there are added tokens, in Hugging Face's order. It finds the tokens
 * that are not `normalized`, normalises the text between them, finds the other tokens in that, and
 * cuts what is left into words. A matcher borrows the scanner that normalises for it. */
#pragma once

#include "worker/apps/bert/text/added/tokens.h"

struct matcher;

/* Whatever the result, the matcher must be freed. */
enum status matcher_create(struct matcher **created, struct scanner *owner,
                           const struct added_tokens *added, struct error *error);

/* Also takes NULL. */
void matcher_free(struct matcher *matcher);

/* As scanner_start() and scanner_next(). */
bool matcher_start(struct matcher *matcher, const struct line *line);
bool matcher_next(struct matcher *matcher, struct word *word);
