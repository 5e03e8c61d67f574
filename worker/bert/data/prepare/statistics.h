/* What `prepare` saw in the text, and the likely mistakes that the figures point to. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct statistics {
    uint64_t lines; /* that hold a word */
    uint64_t json_lines;
    uint64_t documents, one_sentence_documents;
    uint64_t sentences;
    uint64_t words, altered_words, unknown_words;
    uint64_t tokens;
};

/* To stdout. */
void statistics_print(const struct statistics *statistics);

/* To stderr. `learnt` says that the vocabulary came from this text. */
void statistics_warn(const struct statistics *statistics, bool cased, bool learnt);
