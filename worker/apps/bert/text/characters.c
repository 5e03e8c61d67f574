#include "worker/apps/bert/text/characters.h"

#include <string.h>
#include <utf8proc.h>

#include "common/base/util.h"

enum {
    DOTTED_CAPITAL_I = 0x130,
    COMBINING_DOT = 0x307,
};

struct range {
    int32_t first, last;
};

static const struct range chinese[] = {
    {0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},   {0x20000, 0x2A6DF},
    {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F},
};

/* Hugging Face classifies by Unicode 8, so to it the marks, punctuation and format characters that
 * were added later are letters. These ranges hold all of those, up to Unicode 15, and letters. */
static const struct range newer[] = {
    {0x061D, 0x061D},   {0x07FD, 0x07FD},   {0x0890, 0x08E2},   {0x09FD, 0x09FE},
    {0x0A76, 0x0A76},   {0x0AFA, 0x0AFF},   {0x0B55, 0x0B55},   {0x0C04, 0x0C3C},
    {0x0C77, 0x0C77},   {0x0C84, 0x0C84},   {0x0D00, 0x0D00},   {0x0D3B, 0x0D3C},
    {0x0D81, 0x0D81},   {0x0EBA, 0x0EBA},   {0x0ECE, 0x0ECE},   {0x180F, 0x1886},
    {0x1ABF, 0x1ACE},   {0x1B7D, 0x1B7E},   {0x1DF6, 0x1DFB},   {0x2E43, 0x2E5D},
    {0xA82C, 0xA82C},   {0xA8C5, 0xA8C5},   {0xA8FF, 0xA8FF},   {0xA9BD, 0xA9BD},
    {0x10D24, 0x10F89}, {0x11070, 0x11074}, {0x110C2, 0x110CD}, {0x111CF, 0x111CF},
    {0x1123E, 0x11241}, {0x1133B, 0x1133B}, {0x11438, 0x1145E}, {0x11660, 0x1166C},
    {0x116B9, 0x116B9}, {0x1182F, 0x11FFF}, {0x12FF1, 0x13455}, {0x16E97, 0x16F4F},
    {0x16FE2, 0x16FE4}, {0x1CF00, 0x1CF46}, {0x1E000, 0x1E4EF}, {0x1E944, 0x1E95F},
};

static bool within(int32_t code, const struct range *ranges, size_t count)
{
    for (size_t i = 0; i < count && ranges[i].first <= code; i++) {
        if (code <= ranges[i].last)
            return true;
    }
    return false;
}

static bool is_newer(int32_t code)
{
    return within(code, newer, COUNT_OF(newer));
}

static utf8proc_category_t category_in_unicode_8(int32_t code)
{
    if (code == 0x166D || code == 0x111C9)
        return UTF8PROC_CATEGORY_PO;
    if (code == 0x1734)
        return UTF8PROC_CATEGORY_MN;
    return is_newer(code) ? UTF8PROC_CATEGORY_LO : utf8proc_category(code);
}

static bool is_control(int32_t code)
{
    if (code == '\t' || code == '\n' || code == '\r')
        return false;
    utf8proc_category_t category = category_in_unicode_8(code);
    return category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CF ||
           category == UTF8PROC_CATEGORY_CO || code == 0xFFFD;
}

unsigned character_traits(int32_t code)
{
    if (within(code, chinese, COUNT_OF(chinese)))
        return TRAIT_CHINESE;
    return is_control(code) ? TRAIT_CONTROL : code == '[' ? TRAIT_BRACKET : 0;
}

bool character_is_word(int32_t code)
{
    static const struct range others[] = {
        {0x200C, 0x200D},   {0x24B6, 0x24E9},   {0x1F130, 0x1F149},
        {0x1F150, 0x1F169}, {0x1F170, 0x1F189},
    };
    utf8proc_category_t category = utf8proc_category(code);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || within(code, others, COUNT_OF(others));
}

static enum character_kind kind_of(int32_t code, struct normalizer normalizer)
{
    if (!normalizer.keeps_controls && is_control(code))
        return CHARACTER_DROPPED;
    if (!normalizer.joins_chinese && within(code, chinese, COUNT_OF(chinese)))
        return CHARACTER_ALONE;

    utf8proc_category_t category = category_in_unicode_8(code);
    if ((code >= '\t' && code <= '\r') || code == 0x85 ||
        (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP))
        return CHARACTER_SPACE;
    bool punctuation = category >= UTF8PROC_CATEGORY_PC && category <= UTF8PROC_CATEGORY_PO;
    bool ascii_symbol = code > 0 && code < 0x80 && strchr("$+<=>^`|~", code);
    return punctuation || ascii_symbol ? CHARACTER_ALONE : CHARACTER_LETTER;
}

static void append(struct character *character, int32_t code)
{
    character->length +=
        (uint8_t)utf8proc_encode_char(code, (uint8_t *)character->text + character->length);
    character->count++;
}

static void append_in_case(struct character *character, int32_t code, bool cased)
{
    append(character, cased ? code : utf8proc_tolower(code));
    if (!cased && code == DOTTED_CAPITAL_I)
        append(character, COMBINING_DOT);
    /* Where this letter is written, the small form of I is not i. */
    character->altered |= !cased && code == DOTLESS_I;
}

/* Decomposes, and drops the marks. What is left is all of one kind. */
static struct character strip_accents(int32_t code, struct normalizer normalizer)
{
    int32_t parts[4] = {code};
    int unused = 0;
    ssize_t count = is_newer(code) ? 1
                                   : utf8proc_decompose_char(code, parts, COUNT_OF(parts),
                                                             UTF8PROC_DECOMPOSE, &unused);
    struct character character = {.kind = CHARACTER_DROPPED};
    for (ssize_t i = 0; i < count; i++) {
        if (category_in_unicode_8(parts[i]) == UTF8PROC_CATEGORY_MN)
            continue;
        character.kind = kind_of(parts[i], normalizer);
        append_in_case(&character, parts[i], normalizer.cased);
    }
    character.altered |= count > 1 || character.count == 0;
    return character;
}

struct character character_normalise(int32_t code, struct normalizer normalizer)
{
    struct character character = {.kind = kind_of(code, normalizer)};
    if (character.kind == CHARACTER_DROPPED)
        return character;
    if (character.kind == CHARACTER_SPACE && !normalizer.keeps_controls)
        code = ' ';
    if (!normalizer.keeps_accents)
        return strip_accents(code, normalizer);
    append_in_case(&character, code, normalizer.cased);
    return character;
}

/* ---- UTF-8 ---- */

enum {
    LANES = 16,
    HISTORY = 3, /* the bytes before one that decide what it may be */
};

typedef uint8_t lanes __attribute__((vector_size(LANES)));

static inline lanes load(const char *bytes)
{
    lanes loaded;
    memcpy(&loaded, bytes, sizeof loaded);
    return loaded;
}

/* Marks the bytes that may not stand after the three before them. */
static inline lanes find_faults(const char *bytes)
{
    lanes own = load(bytes), before = load(bytes - 1);
    lanes must_continue =
        (lanes)((before >= 0xc0) | (load(bytes - 2) >= 0xe0) | (load(bytes - 3) >= 0xf0));
    lanes overlong = (lanes)(((own & 0xfe) == 0xc0) | ((before == 0xe0) & (own < 0xa0)) |
                             ((before == 0xf0) & (own < 0x90)));
    lanes no_character = (lanes)(((before == 0xed) & (own > 0x9f)) |
                                 ((before == 0xf4) & (own > 0x8f)) | (own > 0xf4));
    return (must_continue ^ (lanes)((own & 0xc0) == 0x80)) | overlong | no_character;
}

/* Zeros stand for what lies outside the text. */
static lanes find_faults_at_edge(const char *text, size_t length, size_t at)
{
    char padded[HISTORY + LANES] = {0};
    size_t history = min_u64(at, HISTORY);
    memcpy(padded + HISTORY - history, text + at - history, history + min_u64(length - at, LANES));
    return find_faults(padded + HISTORY);
}

static bool is_utf8(const char *text, size_t length)
{
    lanes faults = {0};
    for (size_t at = 0; at <= length; at += LANES)
        faults |= at > 0 && at + LANES <= length ? find_faults(text + at)
                                                 : find_faults_at_edge(text, length, at);
    uint64_t halves[2];
    memcpy(halves, &faults, sizeof halves);
    return !(halves[0] | halves[1]);
}

/* One thread checks the text for all the others, and utf8proc alone would hold them up. */
size_t utf8_valid_length(const char *text, size_t length)
{
    if (is_utf8(text, length))
        return length;
    for (size_t at = 0;;) {
        int32_t code;
        ssize_t size = utf8proc_iterate((const uint8_t *)text + at, (ssize_t)(length - at), &code);
        if (size <= 0)
            return at;
        at += (size_t)size;
    }
}
