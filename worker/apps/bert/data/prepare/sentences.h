/* Finds where sentences start among the words of one line. The next-sentence task needs only
 * likely places to cut, so this prefers missing a sentence to splitting one. */
#pragma once

#include "worker/apps/bert/text/words.h"

/* Zeroed at the start of each line. */
struct sentence_finder {
    enum {
        SENTENCE_NOT_BEGUN,
        SENTENCE_OPEN,
        SENTENCE_AFTER_INITIALS, /* such as "J" or "Mrs", which a full stop does not end */
        SENTENCE_MAY_END,        /* before a space and anything but a small letter */
        SENTENCE_ENDS,           /* before anything but a closing mark */
    } state;
};

/* Takes the line's next word, and says whether it starts a sentence. */
bool sentence_starts(struct sentence_finder *finder, const struct word *word);
