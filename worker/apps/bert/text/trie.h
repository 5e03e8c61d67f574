/* Finds the longest of many strings that a text starts with, in one load for each byte. It is a
 * double array: a node's child for a byte is the cell at its base plus that byte, if the cell names
 * it as its parent. Once built it does not change, and any thread may use it. */
#pragma once

#include "common/base/status.h"

#define TRIE_NONE UINT32_MAX

enum {
    TRIE_ROOT = 0
};

struct trie_cell {
    uint32_t base, parent;
    uint32_t string; /* the number of the one that ends here, or TRIE_NONE */
};

struct trie {
    struct trie_cell *cells;
    size_t size, capacity;
    uint32_t hidden_count, first_hidden; /* strings that are empty, or equal to a later one */
};

/* String i starts at text[starts[i]], and one byte parts it from the next. */
struct trie_strings {
    const char *text;
    const uint32_t *starts;
    uint32_t count;
    size_t longest; /* longer ones are left out */
};

/* Whatever the result, the trie must be freed. */
enum status trie_build(struct trie *trie, const struct trie_strings *strings, struct error *error);
void trie_free(struct trie *trie);

/* The node that the whole text leads to from the root, or TRIE_NONE. */
uint32_t trie_find(const struct trie *trie, const char *text, size_t length);

struct trie_match {
    uint32_t string; /* TRIE_NONE if no string ends on the way */
    size_t length;
};

/* Follows the text from `node` as far as it goes. */
static inline struct trie_match trie_longest(const struct trie *trie, uint32_t node,
                                             const char *text, size_t length)
{
    const struct trie_cell *cells = trie->cells;
    struct trie_match match = {TRIE_NONE, 0};
    for (size_t at = 0; at < length;) {
        uint32_t child = cells[node].base + (uint8_t)text[at++];
        if (cells[child].parent != node)
            break;
        node = child;
        /* Whether a string ends here cannot be predicted, so this avoids a branch. */
        size_t ends = -(size_t)(cells[node].string != TRIE_NONE);
        match.string ^= (match.string ^ cells[node].string) & (uint32_t)ends;
        match.length ^= (match.length ^ at) & ends;
    }
    return match;
}
