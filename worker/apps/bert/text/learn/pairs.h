/* For learning a vocabulary: how often each pair of pieces stands side by side, in which words, and
 * which pair is the commonest. It belongs to one thread, and starts zeroed. */
#pragma once

#include <stdbool.h>

#include "worker/apps/bert/text/learn/tally.h"

struct pair {
    uint32_t left, right;
};

struct pairs {
    struct tally counts;
    struct pair_state *states; /* for each entry of `counts` */
    struct occurrence *occurrences;
    struct candidate *heap;
    uint32_t *risen; /* pairs whose count has grown since the heap last heard of them */
    size_t occurrence_count, heap_size, risen_count;
    size_t state_capacity, occurrence_capacity, heap_capacity, risen_capacity;
    uint32_t free_occurrence;
};

struct commonest {
    bool found;
    struct pair pair;
    uint32_t next_occurrence;
};

enum status pairs_add(struct pairs *pairs, struct pair pair, uint32_t word, uint64_t count,
                      struct error *error);
enum status pairs_subtract(struct pairs *pairs, struct pair pair, uint64_t count,
                           struct error *error);

/* Of equally common pairs, the one that was added first. */
enum status pairs_take_commonest(struct pairs *pairs, struct commonest *commonest,
                                 struct error *error);

/* Gives each word in which the taken pair was ever added. False after the last. */
bool pairs_next_word(struct pairs *pairs, struct commonest *commonest, uint32_t *word);

void pairs_free(struct pairs *pairs);
