/* A WordPiece vocabulary, with all else that decides how text becomes its ids. Once built it does
 * not change, and any thread may use it. */
#pragma once

#include "worker/apps/bert/text/added/tokens.h"

enum {
    VOCABULARY_MAX_SIZE = 1 << 24
};

struct vocabulary {
    uint32_t size;                   /* with the added tokens that follow the pieces */
    uint32_t piece_count;            /* the lines of the file */
    uint32_t special[SPECIAL_COUNT]; /* ids */
    char *text;                      /* the file in its clean form: each token, then LF */
    size_t text_length;
    struct normalizer normalizer;
    struct added_tokens added;

    uint32_t *starts; /* of each token in `text` */
    size_t text_capacity, starts_capacity;
    struct trie trie;
    uint32_t continuing; /* the node after "##", or TRIE_NONE */
};

/* From a file with one token a line. Whatever the result, the vocabulary must be freed. */
enum status vocabulary_read(struct vocabulary *vocabulary, const char *path, struct error *error);
void vocabulary_free(struct vocabulary *vocabulary);

/* To build one: zero it, add each token, then finish it. That leaves it uncased, with the five
 * special tokens as its added ones. `name` is for messages. */
enum status vocabulary_add(struct vocabulary *vocabulary, const char *token, size_t length,
                           struct error *error);
enum status vocabulary_finish(struct vocabulary *vocabulary, const char *name, struct error *error);

/* Replaces the added tokens, and takes over `added` whatever the result. The normalizer must be
 * set. Each token has the id of the piece that it equals, or else the next free one. */
enum status vocabulary_set_added(struct vocabulary *vocabulary, struct added_tokens *added,
                                 struct error *error);

/* A piece's text, which LF follows. */
struct piece {
    const char *text;
    size_t length;
};

struct piece vocabulary_piece(const struct vocabulary *vocabulary, uint32_t id);

/* The id of the piece with that text, or TRIE_NONE. */
uint32_t vocabulary_find(const struct vocabulary *vocabulary, const char *text, size_t length);

/* Whether vocab.txt and the case say all about it. */
bool vocabulary_is_plain(const struct vocabulary *vocabulary);

/* Warns on stderr of empty and repeated lines, and of a case that does not suit the tokens. */
void vocabulary_warn(const struct vocabulary *vocabulary, const char *name, bool cased);

/* Identifies how text becomes ids. */
uint64_t vocabulary_digest(const struct vocabulary *vocabulary);

/* Whether the token is a "##" piece. */
bool vocabulary_continues_word(const struct vocabulary *vocabulary, uint32_t id);

/* Cuts a word into the longest pieces from left to right, and returns their number. A word that
 * cannot be cut is one [UNK]. */
size_t vocabulary_encode(const struct vocabulary *vocabulary, const struct word *word,
                         uint32_t ids[WORD_MAX_CHARACTERS]);
