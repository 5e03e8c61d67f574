/* The pass that counts the text's words, for learning a vocabulary. */
#pragma once

#include "worker/bert/data/prepare/input/inputs.h"
#include "worker/bert/text/learn/tally.h"

/* Leaves `words` as learn_count_words() would, given every line in turn. */
enum status count_words(struct tally *words, const struct inputs *inputs,
                        const struct prepare_options *options, struct error *error);
