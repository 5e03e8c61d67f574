#include "worker/apps/bert/data/prepare/sentences.h"

#include <utf8proc.h>

static int32_t first_character(const struct word *word)
{
    int32_t code = (uint8_t)word->source[0];
    if (code >= 0x80)
        utf8proc_iterate((const uint8_t *)word->source, -1, &code);
    return code;
}

static bool is_stop(int32_t code)
{
    return code == '.' || code == '!' || code == '?';
}

/* Stops that have no other use, and need no space after them. */
static bool is_sure_stop(int32_t code)
{
    switch (code) {
    case 0x0589: /* Armenian */
    case 0x061F: /* Arabic */
    case 0x06D4:
    case 0x0964: /* Indic */
    case 0x104B: /* Myanmar */
    case 0x1362: /* Ethiopic */
    case 0x3002: /* Chinese and Japanese */
    case 0xFF01:
    case 0xFF1F:
        return true;
    default:
        return false;
    }
}

static bool is_closing(int32_t code, bool spaced)
{
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_PE || category == UTF8PROC_CATEGORY_PF || is_stop(code) ||
           is_sure_stop(code) || (!spaced && (code == '"' || code == '\''));
}

static bool is_initials(const struct word *word, int32_t code)
{
    if (code < 0x80)
        return word->length <= 3 && code >= 'A' && code <= 'Z';
    return word->length <= 4 && utf8proc_category(code) == UTF8PROC_CATEGORY_LU;
}

/* A stop that stands apart, as in text that was tokenised before, is never an abbreviation's. */
static void pass_word(struct sentence_finder *finder, const struct word *word, int32_t code)
{
    bool abbreviates = finder->state == SENTENCE_AFTER_INITIALS && code == '.' && !word->spaced;
    if (!word->alone)
        finder->state = is_initials(word, code) ? SENTENCE_AFTER_INITIALS : SENTENCE_OPEN;
    else if (is_sure_stop(code) || (is_stop(code) && word->spaced && word->source[1] == ' '))
        finder->state = SENTENCE_ENDS;
    else
        finder->state = is_stop(code) && !abbreviates ? SENTENCE_MAY_END : SENTENCE_OPEN;
}

bool sentence_starts(struct sentence_finder *finder, const struct word *word)
{
    int32_t code = first_character(word);
    bool starts = finder->state == SENTENCE_NOT_BEGUN;
    if (finder->state >= SENTENCE_MAY_END) {
        if (is_closing(code, word->spaced))
            return false;
        starts = finder->state == SENTENCE_ENDS ||
                 (word->spaced && utf8proc_category(code) != UTF8PROC_CATEGORY_LL);
    }
    pass_word(finder, word, code);
    return starts;
}
