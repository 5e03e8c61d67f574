/* The files of a tokenizer's folder, once they are read. */
#pragma once

#include "worker/apps/bert/data/document.h"
#include "worker/apps/bert/text/vocabulary.h"

/* A file that the folder lacks has no root. */
struct sources {
    struct document config, settings, pipeline, added, special;

    /* BertTokenizer builds its own pipeline from the settings, and takes only the pieces from
     * tokenizer.json. PreTrainedTokenizerFast takes that file as it is. */
    bool as_it_is;
};

/* The keys that name the special tokens, by enum special. */
extern const char *const special_keys[SPECIAL_COUNT];

/* Gives the vocabulary the added tokens that Transformers would gather from these files. */
enum status gather_added_tokens(struct vocabulary *vocabulary, const struct sources *sources,
                                struct error *error);
