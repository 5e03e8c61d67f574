/* UTF-8, and what BERT's normaliser makes of one character as Hugging Face's tokenizers define it.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The settings of Hugging Face's BertNormalizer. Zeroed, they are those of an uncased BERT. */
struct normalizer {
    bool cased;
    bool keeps_accents;
    bool joins_chinese;  /* into words, like letters */
    bool keeps_controls; /* as letters */
};

#define NORMALIZER_NONE ((struct normalizer){true, true, true, true})

static inline struct normalizer normalizer_usual(bool cased)
{
    return (struct normalizer){.cased = cased, .keeps_accents = cased};
}

/* Characters that some tokenizers treat in their own way, as bits. */
enum trait {
    TRAIT_CHINESE = 1,
    TRAIT_CONTROL = 2,
    TRAIT_BRACKET = 4, /* the start of a special token */
    TRAIT_ALL = 7,
};

enum {
    DOTLESS_I = 0x131
};

enum character_kind {
    CHARACTER_DROPPED = 1, /* vanishes without ending the word: controls, and uncased marks */
    CHARACTER_SPACE,
    CHARACTER_LETTER, /* joins its neighbours */
    CHARACTER_ALONE,  /* a word by itself: punctuation and Chinese characters */
};

struct character {
    char text[12];  /* the replacement, in UTF-8 */
    uint8_t length; /* of `text` */
    uint8_t count;  /* of characters in `text` */
    uint8_t kind;   /* an enum character_kind */
    bool altered;   /* lower-casing costs it more than its case */
};

struct character character_normalise(int32_t code, struct normalizer normalizer);

unsigned character_traits(int32_t code);

/* Whether a regular expression's \w matches it. */
bool character_is_word(int32_t code);

/* The length of the longest prefix that is UTF-8. */
size_t utf8_valid_length(const char *text, size_t length);

/* Whether a byte of UTF-8 is any but the first of its character. */
static inline bool utf8_continues(char byte)
{
    return (byte & 0xc0) == 0x80;
}

/* Returns the character's size. The line reader has checked the encoding, so this need not. */
static inline size_t utf8_decode(const char *text, int32_t *code)
{
    const uint8_t *bytes = (const uint8_t *)text;
    if (bytes[0] < 0x80) {
        *code = bytes[0];
        return 1;
    }
    size_t size = bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
    *code = bytes[0] & 0x7f >> size;
    for (size_t i = 1; i < size; i++)
        *code = *code << 6 | (bytes[i] & 0x3f);
    return size;
}
