/* Turns text files into a corpus, in bounded memory. It prints statistics to stdout, and progress
 * and warnings to stderr. */
#pragma once

#include <signal.h>
#include <stdbool.h>

#include "common/base/status.h"

struct prepare_options {
    char *const *inputs;
    int input_count;
    const char *output;
    const char *vocabulary; /* a path, or NULL to learn `vocabulary_size` tokens */
    uint32_t vocabulary_size;
    bool cased;
    const volatile sig_atomic_t *stop; /* once it is set, the work fails and leaves nothing */
};

enum status prepare_corpus(const struct prepare_options *options, struct error *error);
