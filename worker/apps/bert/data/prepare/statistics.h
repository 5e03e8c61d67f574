/* What `prepare` saw in the text, and the likely mistakes that the figures point to. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* What can be counted in any part of the text by itself. */
struct text_counts {
    uint64_t lines; /* that hold a word */
    uint64_t json_lines;
    uint64_t words, altered_words, unknown_words;
};

struct statistics {
    struct text_counts text;
    uint64_t files, json_files, empty_files;
    const char *first_empty_file;
    uint64_t documents, one_sentence_documents;
    uint64_t sentences;
    uint64_t tokens;
};

void statistics_add(struct statistics *statistics, const struct text_counts *counts);

/* To stdout. */
void statistics_print(const struct statistics *statistics);

/* To stderr. `learnt` says that the vocabulary came from this text. */
void statistics_warn(const struct statistics *statistics, bool learnt);
