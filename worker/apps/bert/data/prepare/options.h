/* What `prepare` is asked to do. */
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
    bool cased, uncased; /* at most one is set */
    const char *field;   /* every input has records, with their text here */
    bool plain_text;     /* no text file has; with neither, each is judged by its looks */
    int threads;
    const volatile sig_atomic_t *stop; /* once it is set, the work fails and leaves nothing */
};

static inline const char *prepare_field(const struct prepare_options *options)
{
    return options->field ? options->field : "text";
}

static inline enum status prepare_check_stop(const struct prepare_options *options,
                                             struct error *error)
{
    return *options->stop ? FAIL(error, STATUS_ABORTED, "interrupted") : STATUS_OK;
}
