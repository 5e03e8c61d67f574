/* Cuts lines into normalised words, as BERT does before WordPiece. A splitter learns characters as
 * it meets them, so it belongs to one thread. */
#pragma once

#include "worker/bert/text/characters.h"
#include "worker/bert/text/read/lines.h"

enum {
    WORD_MAX_CHARACTERS = 100, /* a longer word is unknown */
    WORD_MAX_BYTES = 4 * WORD_MAX_CHARACTERS,
};

/* In the order of a trained vocabulary's first lines. */
enum special {
    SPECIAL_PAD,
    SPECIAL_UNK,
    SPECIAL_CLS,
    SPECIAL_SEP,
    SPECIAL_MASK,
    SPECIAL_COUNT,
    SPECIAL_NONE = SPECIAL_COUNT,
};

extern const char *const special_tokens[SPECIAL_COUNT];

struct word {
    const char *source;   /* its first byte in the line */
    enum special special; /* if not SPECIAL_NONE, the word is that token and has no text */
    bool alone;           /* punctuation, or a Chinese character */
    bool spaced;          /* white space comes before it */
    bool altered;         /* it lost an accent or a letter was taken apart */
    size_t length;
    char text[WORD_MAX_BYTES + sizeof(struct character)];
};

struct splitter {
    bool cased;
    char letters[256];       /* the normal form of each ASCII letter and digit, else 0 */
    struct character *known; /* the basic plane; kind 0 until first met */
    const char *next, *end;
};

enum status splitter_init(struct splitter *splitter, bool cased, struct error *error);
void splitter_free(struct splitter *splitter);

/* The line must outlive the calls to splitter_next() that follow. */
void splitter_start(struct splitter *splitter, const struct line *line);

/* False at the end of the line. */
bool splitter_next(struct splitter *splitter, struct word *word);
