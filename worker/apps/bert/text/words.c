#include "worker/apps/bert/text/words.h"

#include <stdlib.h>
#include <string.h>

#include "worker/apps/bert/text/added/matcher.h"

const char *const special_tokens[SPECIAL_COUNT] = {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"};

static enum status set_up(struct splitter *splitter, struct normalizer normalizer,
                          struct error *error)
{
    *splitter = (struct splitter){
        .normalizer = normalizer,
        .known = calloc(BASIC_PLANE, sizeof *splitter->known),
        .takes_specials = true,
    };
    if (!splitter->known)
        return FAIL_MEMORY(error, "the tokenizer");
    for (int32_t code = 0; code < 0x80; code++) {
        struct character character = character_normalise(code, normalizer);
        if (character.kind == CHARACTER_LETTER && !character_traits(code))
            splitter->letters[code] = character.text[0];
    }
    return STATUS_OK;
}

enum status splitter_init(struct splitter *splitter, bool cased, struct error *error)
{
    return set_up(splitter, normalizer_usual(cased), error);
}

void splitter_free(struct splitter *splitter)
{
    free(splitter->known);
    matcher_free(splitter->matcher);
}

enum status splitter_follow(struct splitter *splitter, struct normalizer normalizer,
                            const struct added_tokens *added, struct error *error)
{
    if (!splitter->known || memcmp(&splitter->normalizer, &normalizer, sizeof normalizer) != 0) {
        splitter_free(splitter);
        TRY(set_up(splitter, normalizer, error));
    }
    if (splitter->matcher || !added || added->usual)
        return STATUS_OK;
    return matcher_create(&splitter->matcher, splitter, added, error);
}

bool splitter_start(struct splitter *splitter, const struct line *line)
{
    splitter->next = line->text;
    splitter->end = line->text + line->length;
    return !splitter->matcher || matcher_start(splitter->matcher, line);
}

static bool take_special(struct splitter *splitter, struct word *word)
{
    for (enum special special = 0; special < SPECIAL_COUNT; special++) {
        size_t length = strlen(special_tokens[special]);
        if (strncmp(splitter->next, special_tokens[special], length) == 0) {
            word->special = special;
            splitter->next += length;
            return true;
        }
    }
    return false;
}

/* Most text passes through this loop alone. The byte after the line stops it. */
static inline size_t take_ascii_letters(struct splitter *splitter, struct word *word)
{
    const uint8_t *source = (const uint8_t *)splitter->next;
    char *text = word->text + word->length;
    size_t room = WORD_MAX_BYTES - word->length, count = 0;
    for (char letter; count < room && (letter = splitter->letters[source[count]]); count++)
        text[count] = letter;
    splitter->next += count;
    word->length += count;
    return count;
}

static inline void append(struct word *word, const struct character *character)
{
    memcpy(word->text + word->length, character->text, sizeof character->text);
    word->length = min_u64(word->length + character->length, WORD_MAX_BYTES);
    word->altered |= character->altered;
}

/* Passes over white space and dropped characters. False if the line ends first. */
static inline bool find_word(struct splitter *splitter, struct word *word)
{
    word->spaced = *splitter->next == ' ';
    splitter->next += word->spaced;
    while (!splitter->letters[(uint8_t)*splitter->next]) {
        if (splitter->next == splitter->end)
            return false;
        int32_t code;
        struct character scratch;
        size_t size = utf8_decode(splitter->next, &code);
        const struct character *character = splitter_normalise(splitter, code, &scratch);
        if (character->kind >= CHARACTER_LETTER)
            break;
        word->spaced |= character->kind == CHARACTER_SPACE;
        splitter->next += size;
    }
    return true;
}

/* Returns the word's length in characters. */
static inline size_t take_word(struct splitter *splitter, struct word *word)
{
    size_t count = take_ascii_letters(splitter, word);
    while (*splitter->next != ' ' && splitter->next != splitter->end) {
        int32_t code;
        struct character scratch;
        size_t size = utf8_decode(splitter->next, &code);
        const struct character *character = splitter_normalise(splitter, code, &scratch);
        bool alone = character->kind == CHARACTER_ALONE;
        if (character->kind == CHARACTER_SPACE || (alone && count > 0))
            break;
        append(word, character);
        splitter->next += size;
        count += character->count;
        if (alone) {
            word->alone = true;
            break;
        }
        count += take_ascii_letters(splitter, word);
    }
    return count;
}

bool splitter_next(struct splitter *splitter, struct word *word)
{
    if (splitter->matcher)
        return matcher_next(splitter->matcher, word);
    if (!find_word(splitter, word))
        return false;
    word->source = splitter->next;
    word->special = SPECIAL_NONE;
    word->alone = word->altered = false;
    word->length = 0;
    if (*splitter->next == '[' && splitter->takes_specials && take_special(splitter, word))
        return true;
    if (take_word(splitter, word) > WORD_MAX_CHARACTERS) {
        word->special = SPECIAL_UNK;
        word->length = 0;
    }
    return true;
}
