/* Cuts each document into the fewest equal passages that fit a length, and numbers them. Nothing is
 * stored for a passage, so one prepared corpus serves every sequence length. Once built, the index
 * does not change, and any thread may use it. */
#pragma once

#include "worker/apps/bert/data/corpus.h"

enum {
    PASSAGE_MIN_TOKENS = 2 /* one for each part of a pair; a shorter document gives no passage */
};

struct passage {
    const struct shard *shard;
    struct span span;
    struct span document;
};

struct passages {
    const struct corpus *corpus; /* the caller's */
    uint32_t max_length;
    uint64_t count;
    struct index_entry *entries;
    size_t entry_count;
};

/* `max_length` is at least 3. Whatever the result, the index must be freed. */
enum status passages_init(struct passages *passages, const struct corpus *corpus,
                          uint32_t max_length, struct error *error);
void passages_free(struct passages *passages);

struct passage passages_get(const struct passages *passages, uint64_t number);
