/* The pass that turns the text into documents of tokens. */
#pragma once

#include "worker/apps/bert/data/prepare/input/inputs.h"
#include "worker/apps/bert/data/prepare/output/writer.h"
#include "worker/apps/bert/data/prepare/statistics.h"

struct encoding {
    const struct vocabulary *vocabulary;
    struct writer *writer;

    /* The rest starts zeroed. */
    struct statistics statistics;
    unsigned traits; /* of the text */
    uint64_t document_sentences, tokens_before_input;
};

enum status encode_text(struct encoding *encoding, const struct inputs *inputs,
                        const struct prepare_options *options, struct error *error);
