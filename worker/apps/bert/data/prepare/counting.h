/* The pass that counts the text's words, for learning a vocabulary. */
#pragma once

#include "worker/apps/bert/data/prepare/input/inputs.h"
#include "worker/apps/bert/text/learn/tally.h"

/* Leaves `words` as learn_count_words() would, given every line in turn. Unless the options choose
 * a case, the words are uncased only if none loses more than its capitals by that. */
enum status count_words(struct tally *words, bool *cased, const struct inputs *inputs,
                        const struct prepare_options *options, struct error *error);
