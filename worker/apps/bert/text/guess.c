#include "worker/apps/bert/text/guess.h"

#include <utf8proc.h>

/* People put terms of their own in the unused places of uncased vocabularies, so a few tokens
 * prove nothing. Signs count from one token in so many. */
enum {
    CAPITALS_ONE_IN = 20,
    ACCENTS_ONE_IN = 200,
    SAMPLE_SIZE = 4096,
    ALPHABET = 26, /* a lack of capitals says something among so many tokens */
};

/* Steps of this size spread the sample, and meet no token twice. */
#define LARGE_PRIME 2654435761U

struct signs {
    uint32_t small, capital; /* tokens with small letters alone, and with a capital */
    uint32_t capital_only;   /* of the latter, those that have no twin in small letters */
    uint32_t accented;
};

/* Tokens with more than letters, such as [unused1], are no text's words and are left out. */
static void inspect(const struct vocabulary *vocabulary, uint32_t id, struct scanner *uncased,
                    struct signs *signs)
{
    struct piece piece = vocabulary_piece(vocabulary, id);
    char lowered[2 * WORD_MAX_BYTES] = "##";
    size_t at = vocabulary_continues_word(vocabulary, id) ? 2 : 0, length = at;
    bool small = false, capital = false, accented = false;
    while (at < piece.length && piece.length <= WORD_MAX_BYTES) {
        int32_t code;
        struct character scratch;
        at += utf8_decode(piece.text + at, &code);
        const struct character *character = scanner_normalise(uncased, code, &scratch);
        if (character->kind != CHARACTER_LETTER && !character->altered)
            return;
        int32_t lower = utf8proc_tolower(code);
        small |= utf8proc_category(code) == UTF8PROC_CATEGORY_LL;
        capital |= lower != code;
        accented |= character->altered && code != DOTLESS_I;
        length += (size_t)utf8proc_encode_char(lower, (uint8_t *)lowered + length);
    }
    signs->small += small && !capital;
    signs->capital += capital;
    signs->capital_only += capital && vocabulary_find(vocabulary, lowered, length) == TRIE_NONE;
    signs->accented += accented;
}

enum status vocabulary_guess(const struct vocabulary *vocabulary, struct guess *guess,
                             struct error *error)
{
    struct scanner uncased;
    struct signs signs = {0};
    enum status status = scanner_init(&uncased, normalizer_usual(false), error);
    uint64_t count = min_u64(vocabulary->piece_count, SAMPLE_SIZE);
    for (uint64_t i = 0; !status && i < count; i++)
        inspect(vocabulary, (uint32_t)(i * LARGE_PRIME % vocabulary->piece_count), &uncased,
                &signs);
    scanner_free(&uncased);

    *guess = (struct guess){CASE_EITHER, signs.accented > count / ACCENTS_ONE_IN};
    if (signs.capital_only > (signs.small + signs.capital) / CAPITALS_ONE_IN)
        guess->letter_case = CASE_CASED;
    else if (signs.capital == 0 && signs.small >= ALPHABET)
        guess->letter_case = CASE_UNCASED;
    return status;
}
