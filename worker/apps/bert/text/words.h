/* Cuts lines into normalised words, as BERT does before WordPiece. A splitter learns characters as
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

struct added_tokens;

struct splitter {
    struct normalizer normalizer;
    char letters[256];       /* the normal form of each ASCII letter and digit, else 0 */
    struct character *known; /* the basic plane; kind 0 until first met */
    unsigned traits;         /* of the characters met */
    bool takes_specials;     /* it finds the five special tokens itself */
    struct matcher *matcher; /* takes over if a tokenizer has other added tokens than those */
    const char *next, *end;
};

/* For BERT's usual tokenizer. Whatever the result, the splitter must be freed. */
enum status splitter_init(struct splitter *splitter, bool cased, struct error *error);
void splitter_free(struct splitter *splitter);

/* Sets a splitter to another tokenizer, unless it is so already. It may be zeroed. `added` must
 * outlive it, and is NULL for the five special tokens. */
enum status splitter_follow(struct splitter *splitter, struct normalizer normalizer,
                            const struct added_tokens *added, struct error *error);

/* The line must outlive the calls to splitter_next() that follow. False if memory runs out. */
bool splitter_start(struct splitter *splitter, const struct line *line);

/* False at the end of the line. */
bool splitter_next(struct splitter *splitter, struct word *word);

/* character_normalise(), with the splitter's memory. The result may be `scratch`. */
static inline const struct character *splitter_normalise(struct splitter *splitter, int32_t code,
                                                         struct character *scratch)
{
    struct character *character = code < BASIC_PLANE ? &splitter->known[code] : scratch;
    if (character == scratch || !character->kind) {
        *character = character_normalise(code, splitter->normalizer);
        splitter->traits |= character_traits(code);
    }
    return character;
}
