/* What a vocabulary's tokens show of how its text was normalised, for when no file says so. */
#pragma once

#include "worker/apps/bert/text/vocabulary.h"

enum letter_case {
    CASE_EITHER,
    CASE_CASED,
    CASE_UNCASED,
};

struct guess {
    enum letter_case letter_case;
    bool keeps_accents;
};

enum status vocabulary_guess(const struct vocabulary *vocabulary, struct guess *guess,
                             struct error *error);
