/* Cuts lines into normalised words, as BERT does before WordPiece. A scanner learns characters as
 * it meets them, so it belongs to one thread. */
#pragma once

#include "worker/apps/bert/text/characters.h"
#include "worker/apps/bert/text/read/lines.h"

enum {
    WORD_MAX_CHARACTERS = 100, /* a longer word is unknown */
    WORD_MAX_BYTES = 4 * WORD_MAX_CHARACTERS,
    BASIC_PLANE = 0x10000,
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
    SPECIAL_ADDED, /* one of a tokenizer's added tokens */
};

extern const char *const special_tokens[SPECIAL_COUNT];

struct word {
    const char *source;   /* its first byte in the line */
    enum special special; /* if not SPECIAL_NONE, the word is that token and has no text */
    uint32_t id;          /* of an added token */
    bool alone;           /* punctuation, or a Chinese character */
    bool spaced;          /* white space comes before it */
    bool altered;         /* lower-casing cost it more than its case */
    size_t length;
    char text[WORD_MAX_BYTES + sizeof(struct character)];
};

struct scanner {
    struct normalizer normalizer;
    char letters[256];       /* the normal form of each ASCII letter and digit, else 0 */
    struct character *known; /* the basic plane; kind 0 until first met */
    unsigned traits;         /* of the characters met */
    bool takes_specials;     /* it finds the five special tokens itself */
    const char *next, *end;
};

/* Whatever the result, the scanner must be freed. */
enum status scanner_init(struct scanner *scanner, struct normalizer normalizer,
                         struct error *error);
void scanner_free(struct scanner *scanner);

/* The line must outlive the calls to scanner_next() that follow. */
void scanner_start(struct scanner *scanner, const struct line *line);

/* False at the end of the line. */
bool scanner_next(struct scanner *scanner, struct word *word);

/* character_normalise(), with the scanner's memory. The result may be `scratch`. */
static inline const struct character *scanner_normalise(struct scanner *scanner, int32_t code,
                                                        struct character *scratch)
{
    struct character *character = code < BASIC_PLANE ? &scanner->known[code] : scratch;
    if (character == scratch || !character->kind) {
        *character = character_normalise(code, scanner->normalizer);
        scanner->traits |= character_traits(code);
    }
    return character;
}
