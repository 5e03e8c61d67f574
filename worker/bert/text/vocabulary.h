/* A WordPiece vocabulary: its file, one token a line, and the cutting of words into its ids. Once
 * built it does not change, and any thread may use it. */
#pragma once

#include "worker/bert/text/trie.h"
#include "worker/bert/text/words.h"

enum {
    VOCABULARY_MAX_SIZE = 1 << 24
};

struct vocabulary {
    uint32_t size;
    uint32_t special[SPECIAL_COUNT]; /* ids */
    char *text;                      /* the file in its clean form: each token, then LF */
    size_t text_length;

    uint32_t *starts; /* of each token in `text` */
    size_t text_capacity, starts_capacity;
    struct trie trie;
    uint32_t continuing; /* the node after "##", or TRIE_NONE */
};

/* Whatever the result, the vocabulary must be freed. */
enum status vocabulary_read(struct vocabulary *vocabulary, const char *path, struct error *error);
void vocabulary_free(struct vocabulary *vocabulary);

/* To build one: zero it, add each token, then finish it. `name` is for messages. */
enum status vocabulary_add(struct vocabulary *vocabulary, const char *token, size_t length,
                           struct error *error);
enum status vocabulary_finish(struct vocabulary *vocabulary, const char *name, struct error *error);

/* Warns on stderr of empty and repeated lines, and of a case that does not suit the tokens. */
void vocabulary_warn(const struct vocabulary *vocabulary, const char *name, bool cased);

/* Identifies how text becomes ids: the tokens, and the case setting. */
uint64_t vocabulary_digest(const struct vocabulary *vocabulary, bool cased);

/* Whether the token is a "##" piece. */
bool vocabulary_continues_word(const struct vocabulary *vocabulary, uint32_t id);

/* Cuts a word into the longest pieces from left to right, and returns their number. A word that
 * cannot be cut is one [UNK]. */
size_t vocabulary_encode(const struct vocabulary *vocabulary, const struct word *word,
                         uint32_t ids[WORD_MAX_CHARACTERS]);
