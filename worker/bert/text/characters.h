/* UTF-8, and what BERT's normaliser makes of one character as Hugging Face's tokenizers define it.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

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
    bool altered;   /* it lost an accent or was taken apart */
};

struct character character_normalise(int32_t code, bool cased);

/* The length of the longest prefix that is UTF-8. */
size_t utf8_valid_length(const char *text, size_t length);

/* Whether a byte of UTF-8 is any but the first of its character. */
static inline bool utf8_continues(char byte)
{
    return (byte & 0xc0) == 0x80;
}
