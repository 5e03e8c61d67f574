/* Learns a WordPiece vocabulary from text: it starts from single characters and keeps joining the
 * commonest pair of neighbouring pieces. The same text always gives the same vocabulary. */
#pragma once

#include "worker/apps/bert/text/learn/tally.h"
#include "worker/apps/bert/text/splitter.h"
#include "worker/apps/bert/text/vocabulary.h"

enum {
    LEARN_MIN_SIZE = 32
};

/* Adds a line's words to `words`. To bound memory it forgets the rarest when there are many.
 * Sets `*altered` if a word is. */
enum status learn_count_words(struct tally *words, struct splitter *splitter,
                              const struct line *line, bool *altered, struct error *error);

/* Whether `words` could take those of `more` and forget none. */
bool learn_has_room(const struct tally *words, const struct tally *more);

/* The vocabulary has fewer than `size` tokens only if every word is then a token. Whatever the
 * result, it must be freed. */
enum status learn_vocabulary(struct vocabulary *vocabulary, const struct tally *words,
                             uint32_t size, struct error *error);
