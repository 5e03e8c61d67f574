#include "worker/apps/bert/text/words.h"

#include <stdlib.h>
#include <string.h>

const char *const special_tokens[SPECIAL_COUNT] = {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"};

enum status scanner_init(struct scanner *scanner, struct normalizer normalizer, struct error *error)
{
    *scanner = (struct scanner){
        .normalizer = normalizer,
        .known = calloc(BASIC_PLANE, sizeof *scanner->known),
        .takes_specials = true,
    };
    if (!scanner->known)
        return FAIL_MEMORY(error, "the tokenizer");
    for (int32_t code = 0; code < 0x80; code++) {
        struct character character = character_normalise(code, normalizer);
        if (character.kind == CHARACTER_LETTER && !character_traits(code))
            scanner->letters[code] = character.text[0];
    }
    return STATUS_OK;
}

void scanner_free(struct scanner *scanner)
{
    free(scanner->known);
}

void scanner_start(struct scanner *scanner, const struct line *line)
{
    scanner->next = line->text;
    scanner->end = line->text + line->length;
}

static bool take_special(struct scanner *scanner, struct word *word)
{
    for (enum special special = 0; special < SPECIAL_COUNT; special++) {
        size_t length = strlen(special_tokens[special]);
        if (strncmp(scanner->next, special_tokens[special], length) == 0) {
            word->special = special;
            scanner->next += length;
            return true;
        }
    }
    return false;
}

/* Most text passes through this loop alone. The byte after the line stops it. */
static inline size_t take_ascii_letters(struct scanner *scanner, struct word *word)
{
    const uint8_t *source = (const uint8_t *)scanner->next;
    char *text = word->text + word->length;
    size_t room = WORD_MAX_BYTES - word->length, count = 0;
    for (char letter; count < room && (letter = scanner->letters[source[count]]); count++)
        text[count] = letter;
    scanner->next += count;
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
static inline bool find_word(struct scanner *scanner, struct word *word)
{
    word->spaced = *scanner->next == ' ';
    scanner->next += word->spaced;
    while (!scanner->letters[(uint8_t)*scanner->next]) {
        if (scanner->next == scanner->end)
            return false;
        int32_t code;
        struct character scratch;
        size_t size = utf8_decode(scanner->next, &code);
        const struct character *character = scanner_normalise(scanner, code, &scratch);
        if (character->kind >= CHARACTER_LETTER)
            break;
        word->spaced |= character->kind == CHARACTER_SPACE;
        scanner->next += size;
    }
    return true;
}

/* Returns the word's length in characters. */
static inline size_t take_word(struct scanner *scanner, struct word *word)
{
    size_t count = take_ascii_letters(scanner, word);
    while (*scanner->next != ' ' && scanner->next != scanner->end) {
        int32_t code;
        struct character scratch;
        size_t size = utf8_decode(scanner->next, &code);
        const struct character *character = scanner_normalise(scanner, code, &scratch);
        bool alone = character->kind == CHARACTER_ALONE;
        if (character->kind == CHARACTER_SPACE || (alone && count > 0))
            break;
        append(word, character);
        scanner->next += size;
        count += character->count;
        if (alone) {
            word->alone = true;
            break;
        }
        count += take_ascii_letters(scanner, word);
    }
    return count;
}

bool scanner_next(struct scanner *scanner, struct word *word)
{
    if (!find_word(scanner, word))
        return false;
    word->source = scanner->next;
    word->special = SPECIAL_NONE;
    word->alone = word->altered = false;
    word->length = 0;
    if (*scanner->next == '[' && scanner->takes_specials && take_special(scanner, word))
        return true;
    if (take_word(scanner, word) > WORD_MAX_CHARACTERS) {
        word->special = SPECIAL_UNK;
        word->length = 0;
    }
    return true;
}
